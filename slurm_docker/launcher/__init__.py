"""The shim's C source, and where its program is installed.

May import: nothing.
"""

import os
import sys

DATA = os.path.join(os.path.dirname(os.path.dirname(__file__)), "data")
PROGRAM = os.path.join(DATA, "sdocker-shim")


def scripts_directory() -> str:
    """Where pip has put this installation's `sdocker`, if that is not beside Python."""
    return os.path.dirname(os.path.realpath(sys.argv[0]))
