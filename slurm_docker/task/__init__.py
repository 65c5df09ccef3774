"""The task's side: observe, ask, open handles, and become the shim's client.

May import: direct, keeper, rootfs, images, devices, mpi, slurm, plan, launcher, wire, common.
"""
