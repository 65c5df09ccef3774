"""`_sdocker PROGRAM IGNORED TURN PATH ARGUMENT...`, which entry.c becomes."""

import gc
import os
import sys

from ..common import signals
from ..common.errors import SdockerError
from . import dispatch, guarded


def _start() -> None:
    if len(sys.argv) < 5 or sys.argv[1] not in ("sdocker", "sdocker-spank"):
        raise SdockerError("_sdocker is a part of sdocker, and no command of its own", "use `sdocker`")
    _, program, ignored, turn, *sys.argv = sys.argv
    signals.remember(ignored)
    if int(turn) >= 0:
        from ..keeper import client

        os.set_inheritable(int(turn), False)
        client.turn.append(int(turn))
    if program == "sdocker":
        dispatch(sys.argv[1:])
    else:
        from . import spank

        spank.start(sys.argv[1:])


def main() -> None:
    # Loading modules makes no garbage, and looking for some would take a tenth of that time.
    gc.set_threshold(50_000)
    guarded(_start)
