"""A container's files: copying them in and out, and making an image of them. This runs in the user's processes.

May import: keeper, images, plan, wire, common.
"""
