"""Installing sdocker on a node, and checking it.

May import: client, devices, direct, helper, keeper, mpi, plan, rootfs, shim, slurm, store, wire, common.
"""
