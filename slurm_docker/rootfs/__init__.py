"""What sdocker adds to an image's files before a container runs on them.

May import: runtime, plan, wire, common.
"""
