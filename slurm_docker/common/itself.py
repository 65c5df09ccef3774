"""The command line with which sdocker starts itself."""

import sys

# Not `-m`, which would let a file like random.py in the user's directory stand in for Python's own.
_MAIN = "import sys; sys.path[:] = filter(None, sys.path); import slurm_docker.__main__"
SELF = [sys.executable, *(["-E"] if sys.flags.ignore_environment else []), "-c", _MAIN]
