"""Installing sdocker on a node, and checking it.

May import: client, daemon, devices, mpi, plan, shim, slurm, wire, common.
"""
