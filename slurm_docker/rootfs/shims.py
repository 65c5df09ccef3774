"""Starts the shim for one of the steps in launcher/building.c."""

import os
import socket
from collections.abc import Mapping, Sequence

from .. import launcher
from ..common import forks
from ..wire import shim_protocol


class Shim:
    """Leaving the `with` block closes our socket to it, and doesn't end it."""

    def __init__(self, words: Sequence[str], stdin: int, env: Mapping[str, str] | None = None) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        actions = [(os.POSIX_SPAWN_DUP2, stdin, 0), (os.POSIX_SPAWN_DUP2, theirs.fileno(), 1)]
        with theirs:
            try:
                self.pid = os.posix_spawn(launcher.PROGRAM, ["sdocker", *words], env or {}, file_actions=actions)
            except OSError:
                self._socket.close()
                raise

    def __enter__(self) -> "Shim":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def order(self, value: int = 0, fd: int | None = None) -> None:
        shim_protocol.say(self._socket, shim_protocol.NAMESPACE, value, fd)

    def answer(self) -> int:
        """Returns its next descriptor, or raises the OSError that it has met."""
        forks.wait_for(self._socket)
        word, fds, _, _ = socket.recv_fds(self._socket, shim_protocol.WORD.size, 1)
        if fds:
            os.set_inheritable(fds[0], False)
            return fds[0]
        if not word:
            raise forks.killed()
        number = shim_protocol.WORD.unpack(word)[1]
        raise OSError(number, os.strerror(number))
