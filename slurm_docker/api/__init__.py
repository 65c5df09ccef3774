"""Docker's Engine API, and containers as it describes them. server.py lists the modules that have routes.

May import: keeper, mpi, slurm, plan, wire, common.
"""
