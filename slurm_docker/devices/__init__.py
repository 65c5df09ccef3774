"""The node's GPUs and their driver.

May import: mpi, plan, wire, common.
"""
