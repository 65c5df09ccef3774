"""MPI and distributed training: the ranks' variables, hostfiles and MPIJobs.

May import: slurm, plan, wire, common.
"""
