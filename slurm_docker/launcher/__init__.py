"""The shim's C source, and where its program is installed.

May import: nothing.
"""

import functools
import os
import signal
import sys

DATA = os.path.join(os.path.dirname(os.path.dirname(__file__)), "data")
PROGRAM = os.path.join(DATA, "sdocker-shim")
_all_signals = functools.cache(signal.valid_signals)


def spawn_client(monitor: int, line: int, spec: int, options: str, stdio: tuple[int, int, int]) -> int:
    """Starts the shim's client as a child, with no signal blocked or ignored. `line` may be -1. Returns its pid."""
    actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]
    # Duplicating a descriptor onto itself has it stay open.
    actions += [(os.POSIX_SPAWN_DUP2, fd, fd) for fd in (monitor, line, spec) if fd >= 0]
    argv = ["sdocker", "client", str(monitor), str(line), str(spec), options]
    return os.posix_spawn(PROGRAM, argv, {}, file_actions=actions, setsigmask=(), setsigdef=_all_signals())


def scripts_directory() -> str:
    """Where pip has put this installation's `sdocker`, if that is not beside Python."""
    return os.path.dirname(os.path.realpath(sys.argv[0]))
