"""From an image to a container's root: its layers or its mounted file, and what is fitted into that.

May import: images, runtime, privileged, slurm, store, plan, wire, common.
"""
