"""Work that is done in a child process, because it enters namespaces. The child ends with its answer."""

import contextlib
import errno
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
from typing import Any, NamedTuple

from . import syscalls
from .errors import SdockerError

MAX_FDS = 32
# What a FUSE file system answers while its server dies, and from then on.
SERVER_LOST = (errno.ECONNABORTED, errno.ENOTCONN)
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
        if error.errno in SERVER_LOST:
            hint = "a file system's server has died, such as the image's squashfuse_ll; try again, with more --mem"
        raise SdockerError(f"can't {what}: {error.strerror}", hint) from None


def forbid_imports() -> None:
    """For a child whose root is about to change: a module would then be looked for among an image's files."""
    sys.meta_path.clear()


def close_all_but(kept: Iterable[int | None]) -> None:
    """For a new child. Its parent's objects must never be collected, or they would close numbers that are reused."""
    gc.disable()
    syscalls.close_all_but(fd for fd in kept if fd is not None)


def respond(channel: socket.socket, work: Callable[[], Answer]) -> None:
    """Does the work, and sends its answer or its failure."""
    answer = Answer()
    failure = None
    try:
        answer = work()
    except SdockerError as error:
        failure = error.message, error.hint
    except Exception as error:
        failure = f"a child of sdocker's failed: {error!r}", "try `sdocker doctor`"
    with contextlib.suppress(ConnectionError):
        socket.send_fds(channel, [b" "], answer.fds)
        channel.sendall(json.dumps([answer.result, failure], default=vars).encode())
        channel.shutdown(socket.SHUT_WR)


class TooSlow(SdockerError):
    """A file system hangs."""


def wait_for(channel: socket.socket, waiting: Callable[[], None] = lambda: None, seconds: float | None = 60) -> None:
    """Returns when there is something to read. `waiting` is called now and then, and raises to give up."""
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    started = time.monotonic()
    while not poller.poll(500):
        waiting()
        if seconds and time.monotonic() > started + seconds:
            raise TooSlow(f"mounting took more than {seconds} s", "does one of the file systems hang?")


def killed() -> SdockerError:
    return SdockerError("a child of sdocker's was killed", "the job may be out of memory; try again")


def receive(channel: socket.socket) -> Answer:
    """Returns what `respond` has sent, or raises the failure."""
    fds = []
    text = b""
    with contextlib.suppress(ConnectionError), channel.makefile("rb") as rest:
        fds = socket.recv_fds(channel, 1, MAX_FDS)[1]
        text = rest.read()
    for fd in fds:
        os.set_inheritable(fd, False)
    if not text:
        raise killed()
    result, failure = json.loads(text)
    if failure:
        raise SdockerError(*failure)
    return Answer(result, fds)


def call(
    work: Callable[[], Answer], *fds: int | None, waiting: Callable[[], None] = lambda: None, seconds: float | None = 60
) -> Answer:
    """The child has only these descriptors, besides the first three."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if (pid := os.fork()) == 0:
                try:
                    close_all_but([theirs.fileno(), *fds])
                    respond(theirs, work)
                finally:
                    os._exit(0)
        try:
            wait_for(ours, waiting, seconds)
        except SdockerError:
            # It may be stuck in a hung file system, so nothing waits for its end.
            os.kill(pid, signal.SIGKILL)
            threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()
            raise
        try:
            return receive(ours)
        finally:
            os.waitpid(pid, 0)
