"""Image stores: directories of squashfs files that every node can read. All of this runs as the user.

May import: devices, mpi, slurm, plan, wire, common.
"""
