"""Direct mode: Docker runs the image itself, for a user who may use its socket.

May import: keeper, rootfs, images, devices, slurm, plan, launcher, wire, common.
"""
