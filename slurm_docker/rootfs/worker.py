"""The keeper's one lasting child, which is in the job's user namespace and does each piece of work in a new thread.

A fork of Python costs more than a container's mounts, and more with each thread that the keeper has. A thread can have
its own root, descriptors and namespaces just as well, and loses them when it ends. Only a user namespace is the whole
process's. So work that comes here may change all those, and need not close a bare descriptor. It can't import, and
/proc/self is not its own: /proc/thread-self is.
"""

import _thread
import array
import contextlib
import fcntl
import gc
import itertools
import os
import pickle
import select
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

from ..common import forks, syscalls
from ..common.errors import SdockerError
from ..common.forks import Answer


def _renumber(fds: Sequence[int], numbers: Sequence[int]) -> None:
    """Gives each descriptor the number that it has in the keeper, by which the work knows it."""
    free = max(*fds, *numbers) + 1
    copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, free) for fd in fds]
    for fd in fds:
        os.close(fd)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number, inheritable=False)
        os.close(copy)


def _attend(requests: socket.socket, next_turn: _thread.LockType) -> None:
    try:
        syscalls.unshare(syscalls.DIRECTORIES | syscalls.DESCRIPTORS)
        message, fds, _, _ = socket.recv_fds(requests, 4 * forks.MAX_FDS, forks.MAX_FDS)
    except OSError:
        message = b""
    if not message:
        os._exit(0)
    next_turn.release()
    _renumber(fds, numbers := array.array("i", message))
    with socket.socket(fileno=numbers[0]) as channel, channel.makefile("rb") as pickled:
        forks.respond(channel, lambda: pickle.load(pickled)())


def _serve(requests: socket.socket, users: int) -> NoReturn:
    forks.close_all_but([requests.fileno(), users])
    gc.freeze()
    syscalls.rename_process("sdocker-worker")
    syscalls.enter_namespace(users, syscalls.USER_NAMESPACE)
    os.close(users)
    forks.forbid_imports()
    # The containers' first processes are our children.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    next_turn = _thread.allocate_lock()
    turns = itertools.count(1)
    while True:
        next_turn.acquire()
        # Only here, since a collected object would close its descriptor's number among another thread's.
        if next(turns) % 100 == 0:
            gc.collect()
        _thread.start_new_thread(_attend, (requests, next_turn))


class _Process:
    def __init__(self, users: int) -> None:
        self.requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            if (pid := os.fork()) == 0:
                try:
                    _serve(theirs, users)
                finally:
                    os._exit(0)
        self._pid = pid
        self._pidfd = os.pidfd_open(pid)
        # The calls that it has yet to answer.
        self.calls = 0

    def has_ended(self, within_seconds: float = 0) -> bool:
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(within_seconds * 1000))

    def kill(self) -> None:
        """Waits for its end, unless that takes long."""
        self.requests.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            if self.has_ended(within_seconds=1):
                os.waitpid(self._pid, 0)
        os.close(self._pidfd)


class Worker:
    """It holds nothing that lasts, so a new one takes its place if it dies or hangs."""

    def __init__(self, users: int) -> None:
        self._users = users
        self._lock = threading.RLock()
        self._process: _Process | None = None

    def start(self) -> _Process:
        with self._lock:
            if self._process and self._process.has_ended():
                self._retire(self._process)
            self._process = self._process or _Process(self._users)
            return self._process

    def _retire(self, process: _Process) -> None:
        """It gets no more calls, and is killed when it has answered the others."""
        with self._lock:
            if self._process is process:
                self._process = None
                if not process.calls:
                    process.kill()

    def call(self, work: Callable[[], Answer], *fds: int | None, waiting: Callable[[], None] = lambda: None) -> Answer:
        """As `forks.call`, for work that can be pickled."""
        with self._lock:
            process = self.start()
            process.calls += 1
        try:
            ours, theirs = socket.socketpair()
            with ours:
                with theirs, contextlib.suppress(ConnectionError):
                    numbers = [theirs.fileno(), *(fd for fd in fds if fd is not None)]
                    socket.send_fds(process.requests, [array.array("i", numbers)], numbers)
                with contextlib.suppress(ConnectionError):
                    ours.sendall(pickle.dumps(work))
                try:
                    forks.wait_for(ours, waiting)
                except SdockerError:
                    # Its thread may be stuck in a hung file system, and must not go on later.
                    self._retire(process)
                    raise
                return forks.receive(ours)
        finally:
            with self._lock:
                process.calls -= 1
                if process is not self._process and not process.calls:
                    process.kill()

    def end(self) -> None:
        if process := self._process:
            self._retire(process)
