"""Every system call that needs root. Kept small, to be audited in one sitting.

May import: slurm, plan, wire, common.
"""
