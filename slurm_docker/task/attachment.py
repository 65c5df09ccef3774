"""Connects this task's stdio to a container's command, which the keeper has the stdio of."""

import contextlib
import os
import re
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterable, Iterator

from ..common.errors import SdockerError
from ..keeper.client import Keeper
from ..wire import operations as op

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Detached(Exception):
    """The user has typed the keys to leave."""


def parse_keys(text: str) -> bytes:
    """Reads keys as Docker writes them: ctrl-p,ctrl-q."""
    keys = text.split(",")
    if not all(re.fullmatch(r"ctrl-[a-z@\[\\\]^_]|[!-~]", key) for key in keys):
        raise SdockerError(f"--detach-keys {text}: not a list of keys", "write ctrl-p,ctrl-q")
    return bytes(ord(key[-1]) & 0x1F if key.startswith("ctrl-") else ord(key) for key in keys)


def copy_stdin(chunks: Iterable[bytes], fd: int, keys: bytes = b"") -> bool:
    """Returns whether it has ended at the keys. The start of those is held back until it is clear what follows."""
    held = b""
    with contextlib.suppress(OSError), open(fd, "wb") as command:
        for chunk in chunks:
            data = held + chunk
            if keys and keys in data:
                command.write(data.partition(keys)[0])
                return True
            count = max((size for size in range(len(keys)) if data.endswith(keys[:size])), default=0)
            held = data[len(data) - count :]
            command.write(data[: len(data) - count])
            command.flush()
    return False


def _own_stdin() -> Iterator[bytes]:
    return iter(lambda: os.read(0, 65536), b"")


def feed(name: str) -> None:
    """Copies stdin to the command, and leaves its output to the log."""
    keeper = Keeper()
    next(keeper.follow(op.AttachContainer(name, stdin=True)))
    for fd in keeper.handles:
        copy_stdin(_own_stdin(), fd)


def _tell_keeper(request: op.Operation[None]) -> None:
    # The command may have just ended.
    with contextlib.suppress(SdockerError):
        Keeper().ask(request)


@contextlib.contextmanager
def _as_terminal(name: str) -> Iterator[None]:
    def resize(*_: object) -> None:
        columns, rows = os.get_terminal_size(0)
        _tell_keeper(op.ResizeTerminal(name, rows, columns))

    def leave(*_: object) -> None:
        raise Detached

    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    # The command's terminal may write no carriage returns.
    modes = termios.tcgetattr(0)
    modes[tty.OFLAG] = saved[tty.OFLAG]
    termios.tcsetattr(0, termios.TCSADRAIN, modes)
    signal.signal(signal.SIGWINCH, resize)
    signal.signal(signal.SIGALRM, leave)
    try:
        resize()
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, saved)


def attach(name: str, has_terminal: bool, stdin: bool, passes_signals: bool, keys: bytes) -> int:
    """Returns the command's status, or 0 if the user has left it running."""
    keeper = Keeper()
    output = keeper.follow(op.AttachContainer(name, stdin))
    next(output)
    is_typed = bool(has_terminal and keeper.handles and os.isatty(0))

    def copy(fd: int) -> None:
        if copy_stdin(_own_stdin(), fd, keys if is_typed else b""):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    for number in PASSED_ON if passes_signals and not has_terminal else ():
        signal.signal(number, lambda got, _: _tell_keeper(op.KillContainer(name, got)))
    with contextlib.suppress(Detached), _as_terminal(name) if is_typed else contextlib.nullcontext():
        for fd in keeper.handles:
            threading.Thread(target=copy, args=(fd,), daemon=True).start()
        try:
            while True:
                data, stream = next(output)
                file = sys.stderr if stream == 2 else sys.stdout
                file.buffer.write(data)
                file.flush()
        except StopIteration as end:
            return int(end.value)
    return 0
