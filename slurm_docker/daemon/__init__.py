"""sdockerd: the socket, the check of each caller, and one handler for each request.

May import: containers, rootfs, images, runtime, privileged, devices, slurm, store, plan, wire, common.
"""
