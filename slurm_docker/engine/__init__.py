"""The job's own rootless Docker, for builds and for what api/ does not serve. All of this runs as the user.

May import: task, keeper, rootfs, images, devices, plan, wire, common.
"""
