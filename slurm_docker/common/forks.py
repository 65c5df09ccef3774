"""Work that is done in a child process, because it enters namespaces. The child ends with its answer."""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from . import syscalls
from .errors import SdockerError

MAX_FDS = 32
# A child takes no lock that another thread of its parent could have held.
warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)


class Answer(NamedTuple):
    # Anything that JSON can hold.
    result: Any = None
    fds: Sequence[int] = ()


@contextlib.contextmanager
def doing(what: str, hint: str = "`sdocker doctor` checks this node") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SdockerError(f"can't {what}: {error.strerror}", hint) from None


def forbid_imports() -> None:
    """For a child whose root is about to change: a module would then be looked for among an image's files."""
    sys.meta_path.clear()


def close_all_but(kept: Iterable[int | None]) -> None:
    """For a new child. Its parent's objects must never be collected, or they would close numbers that are reused."""
    gc.disable()
    syscalls.close_all_but(fd for fd in kept if fd is not None)


def send(channel: socket.socket, answer: Answer, failure: SdockerError | None = None) -> None:
    error = failure and (failure.message, failure.hint)
    socket.send_fds(channel, [b" "], answer.fds)
    channel.sendall(json.dumps([answer.result, error], default=vars).encode())
    channel.shutdown(socket.SHUT_WR)


def _work_and_exit(channel: socket.socket, work: Callable[[socket.socket], Answer]) -> NoReturn:
    try:
        send(channel, work(channel))
    except SdockerError as error:
        send(channel, Answer(), error)
    except Exception as error:
        send(channel, Answer(), SdockerError(f"a child of sdocker's failed: {error!r}", "try `sdocker doctor`"))
    finally:
        os._exit(0)


class Child:
    """`work` gets the channel, so that it can `send` its answer and then execute a program."""

    def __init__(self, work: Callable[[socket.socket], Answer], *fds: int | None) -> None:
        self._channel, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            close_all_but([theirs.fileno(), *fds])
            _work_and_exit(theirs, work)
        theirs.close()

    def _wait_for_answer(self, waiting: Callable[[], None], seconds: float | None) -> None:
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        started = time.monotonic()
        while not poller.poll(500):
            waiting()
            if seconds and time.monotonic() > started + seconds:
                raise TooSlow(f"mounting took more than {seconds} s", "does one of the file systems hang?")

    def answer(self, waiting: Callable[[], None] = lambda: None, seconds: float | None = 60) -> Answer:
        """`waiting` is called now and then, and raises to give up."""
        with self._channel, self._channel.makefile("rb") as rest:
            try:
                self._wait_for_answer(waiting, seconds)
            except SdockerError:
                # It may be stuck in a hung file system, so nothing waits for its end.
                os.kill(self.pid, signal.SIGKILL)
                threading.Thread(target=os.waitpid, args=(self.pid, 0), daemon=True).start()
                raise
            fds = socket.recv_fds(self._channel, 1, MAX_FDS)[1]
            for fd in fds:
                os.set_inheritable(fd, False)
            text = rest.read()
        if not text:
            os.waitpid(self.pid, 0)
            raise SdockerError("a child of sdocker's was killed", "the job may be out of memory; try again")
        result, error = json.loads(text)
        if error:
            os.waitpid(self.pid, 0)
            raise SdockerError(*error)
        return Answer(result, fds)


class TooSlow(SdockerError):
    """A file system hangs."""


def call(
    work: Callable[[], Answer], *fds: int | None, waiting: Callable[[], None] = lambda: None, seconds: float | None = 60
) -> Answer:
    """The child has only these descriptors, besides the first three."""
    child = Child(lambda _: work(), *fds)
    answer = child.answer(waiting, seconds)
    os.waitpid(child.pid, 0)
    return answer
