"""Installing sdocker on a node, and checking it.

May import: helper, engine, task, direct, keeper, rootfs, images, devices, slurm, plan, launcher, wire, common.
"""
