"""The task's side: observe, ask, open handles, and become the shim's client.

May import: daemon, containers, images, runtime, privileged, mpi, devices, slurm, store, plan, shim, wire, common.
"""
