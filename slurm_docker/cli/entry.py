"""`_sdocker PROGRAM IGNORED PATH ARGUMENT...`, which entry.c becomes."""

import sys

from ..common import signals
from ..common.errors import SdockerError
from . import dispatch, guarded


def _start() -> None:
    if len(sys.argv) < 4 or sys.argv[1] not in ("sdocker", "sdocker-spank"):
        raise SdockerError("_sdocker is a part of sdocker, and no command of its own", "use `sdocker`")
    _, program, ignored, *sys.argv = sys.argv
    signals.remember(ignored)
    if program == "sdocker":
        dispatch(sys.argv[1:])
    else:
        from . import spank

        spank.start(sys.argv[1:])


def main() -> None:
    guarded(_start)
