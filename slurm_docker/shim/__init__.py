"""The shim's C source, and where its program is installed.

May import: nothing.
"""

import os

DATA = os.path.join(os.path.dirname(os.path.dirname(__file__)), "data")
PROGRAM = os.path.join(DATA, "sdocker-shim")
