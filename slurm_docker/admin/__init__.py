"""Installing sdocker on a node, and checking it.

May import: helper, task, direct, keeper, rootfs, images, devices, slurm, plan, launcher, wire, common.
"""
