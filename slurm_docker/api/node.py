"""How the API reaches the job's keeper. It sends the same operations as the command line."""

import select
import socket
from typing import TypeVar

from ..keeper.client import Keeper
from ..wire import protocol
from ..wire.operations import Operation

T = TypeVar("T")


def ask(operation: Operation[T]) -> T:
    return Keeper(need="lasting").ask(operation)


class Watched(Keeper):
    """For what may take for good. It raises Hangup when the HTTP client has closed its socket both ways."""

    def __init__(self, peer: socket.socket) -> None:
        super().__init__(need="lasting")
        self._peer = peer

    def _next(self) -> protocol.Frame:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        poller.register(self._peer, select.POLLHUP)
        if self._peer.fileno() in dict(poller.poll()):
            raise protocol.Hangup("the client has gone")
        return super()._next()

    def _open(self, request: object) -> protocol.Frame:
        """The keeper outlasts us, so a second attempt would be in vain."""
        assert self._unused
        self.connection, self._unused = self._unused, None
        try:
            return self._exchange(request)
        except BaseException:
            self.connection.close()
            raise
