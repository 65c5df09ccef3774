"""Image stores: directories of squashfs files that every node can read. All of this runs as the user.

May import: devices, slurm, plan, wire, common.
"""
