"""Docker's Engine API, and containers as it describes them. server.py lists the modules that have routes.

May import: files, task, keeper, rootfs, images, devices, slurm, plan, wire, common.
"""
