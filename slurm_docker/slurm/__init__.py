"""What Slurm gave a task: its cgroups, its GRES, and the controller's word on them.

May import: wire, common.
"""
