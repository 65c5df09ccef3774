"""The signals that Python ignores for itself. A program that takes its place must get them as the task had them."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from .errors import SdockerError

OVERWRITTEN = (signal.SIGPIPE, signal.SIGXFSZ)
_ignored_by_task: set[int] = set()


def remember(digits: str) -> None:
    """From entry.c, with a 1 for each that was ignored."""
    _ignored_by_task.update(number for number, digit in zip(OVERWRITTEN, digits, strict=False) if digit == "1")


def restore() -> None:
    for number in OVERWRITTEN:
        signal.signal(number, signal.SIG_IGN if number in _ignored_by_task else signal.SIG_DFL)


def execute(argv: Sequence[str], env: Mapping[str, str], hint: str) -> NoReturn:
    """Has a program of the node's take this process's place."""
    restore()
    try:
        os.execvpe(argv[0], [*argv], env)
    except OSError as error:
        raise SdockerError(f"can't execute {argv[0]}: {error.strerror}", hint) from None
