"""Docker containers under Slurm. The modules are internal; the command line is the interface."""

__version__ = "0.3.0"
