"""The keeper: one process of the user's for a job on a node. It plans, mounts images, and knows the containers.

It holds nothing that its user lacks.

May import: rootfs, images, devices, slurm, plan, launcher, wire, common.
"""
