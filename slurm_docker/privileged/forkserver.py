"""A root process of sdockerd's that has done its imports, and forks once for each job. rootfs/helpers.py calls it."""

import fcntl
import functools
import gc
import os
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Any

from ..wire import protocol, schema
from ..wire.helpers import Descriptors
from . import children
from .children import Answer

Handlers = Mapping[type, Callable[[Any], Answer | None]]


def _renumber(received: dict[int, int]) -> None:
    """Gives each descriptor the number that it has in sdockerd."""
    above = max([2, *received, *received.values()]) + 1
    moved = {number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, above) for number, fd in received.items()}
    protocol.close_all([*received.values()])
    for number, fd in moved.items():
        os.dup2(fd, number, inheritable=False)
        os.close(fd)


def _work(handlers: Handlers, channel: socket.socket) -> Answer:
    # With its children in a group, so that sdockerd can end them all.
    os.setpgid(0, 0)
    protocol.send(channel, protocol.Done(os.getpid()), [pidfd := os.pidfd_open(os.getpid())])
    os.close(pidfd)
    received: dict[int, int] = {}
    while (frame := children.receive(channel)).holds(Descriptors):
        received |= zip(schema.load(Descriptors, frame.body).numbers, frame.fds, strict=True)
    _renumber(received)
    kind = next(filter(frame.holds, handlers))
    return handlers[kind](frame.request(kind)) or Answer()


def serve(handlers: Handlers) -> None:
    """Each message on stdin, a socket, brings the channel for one job."""
    os.umask(0o022)
    # A job may be moved into a step, all of whose processes Slurm can signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    # Or a child's collector would write to, and so copy, every page that it shares with us.
    gc.freeze()
    while fds := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # The channel is our stdin's successor, so that no descriptor of sdockerd's can have its number.
            os.dup2(fds[0], 0, inheritable=False)
            protocol.close_all(fds)
            children.answer_and_exit(requests, functools.partial(_work, handlers))
        protocol.close_all(fds)
