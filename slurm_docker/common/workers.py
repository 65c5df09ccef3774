"""Calls a function in a new Python, for work that changes its process, or that a threaded server must not do itself."""

import importlib
import json
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from . import errors
from .errors import SdockerError

CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
Work = Callable[..., Iterable[bytes]]


def output(
    work: Work, *arguments: Any, given: Iterable[bytes] = (), fds: Sequence[int] = ()
) -> Generator[bytes, None, None]:
    """Yields what `work` yields, and raises its errors. Closing the generator ends the worker.

    The arguments travel as JSON, and not on a command line, which others can read. `given` is the worker's stdin.
    """
    from . import programs

    with open(os.memfd_create("order"), "w+b", 0) as note:
        note.write(json.dumps([work.__module__, work.__name__, arguments]).encode())
        note.seek(0)
        argv = [sys.executable, "-I", "-S", "-Xutf8", "-c", CHILD, str(note.fileno()), *filter(None, sys.path)]
        try:
            yield from programs.output(argv, "try again", given, ending=signal.SIGTERM, pass_fds=[note.fileno(), *fds])
        except programs.Failed:
            note.seek(0)
            failure = note.read().partition(b"\n")[2]
            if not failure:
                raise
            kind, message, hint = json.loads(failure)
            raise getattr(errors, kind)(message, hint) from None


def result(work: Work, *arguments: Any, given: Iterable[bytes] = (), fds: Sequence[int] = ()) -> Any:
    """Returns the one value that `work` yields as JSON, or None if it yields nothing."""
    return json.loads(b"".join(output(work, *arguments, given=given, fds=fds)) or "null")


def line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def serve(fd: int) -> None:
    """This is the worker's main function. It notes a failure below its order."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with open(fd, "r+b", 0) as note:
        module, name, arguments = json.loads(note.read())
        try:
            for chunk in getattr(importlib.import_module(module), name)(*arguments):
                sys.stdout.buffer.write(chunk)
                sys.stdout.buffer.flush()
        except Exception as error:
            known = error if isinstance(error, SdockerError) else SdockerError(f"{name} failed: {error!r}")
            kind = next(each for each in type(known).__mro__ if each.__module__ == errors.__name__)
            note.write(b"\n" + line([kind.__name__, known.message, known.hint]))
            sys.exit(1)
