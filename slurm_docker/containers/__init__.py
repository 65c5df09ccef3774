"""A container's life cycle: its plan, its states and record, its tasks, and its end.

May import: rootfs, images, runtime, privileged, devices, slurm, plan, wire, common.
"""
