"""Docker containers under Slurm. The modules are internal; the command line is the interface."""

import os

__version__ = "0.3.0"

if not (hasattr(os, "memfd_create") and hasattr(os, "pidfd_open")):
    from .common import syscalls

    syscalls.complete_python()
