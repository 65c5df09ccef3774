"""The job's own rootless Docker, for the tools that want Docker's socket. All of this runs as the user.

May import: task, keeper, rootfs, images, devices, plan, wire, common.
"""
