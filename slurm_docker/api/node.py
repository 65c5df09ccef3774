"""How the API reaches the job's keeper. It sends the same operations as the command line."""

import contextlib
import select
import socket
from collections.abc import Iterator
from typing import TypeVar

from ..common.errors import Conflict
from ..images.callbacks import User
from ..keeper.client import Keeper, connect
from ..wire import protocol
from ..wire.operations import ContainerInfo, InspectContainer, Operation
from ..wire.run import Settings

T = TypeVar("T")


def ask(operation: Operation[T]) -> T:
    return Keeper(need="lasting").ask(operation)


def find(name: str) -> tuple[ContainerInfo, Settings]:
    container = ask(InspectContainer(name))
    assert container.settings
    return container, container.settings


def refuse_paused(container: ContainerInfo) -> None:
    if container.state == "paused":
        raise Conflict(f"container {container.name} is paused", "unpause it first")


@contextlib.contextmanager
def as_task() -> Iterator[Keeper]:
    """Gives the keeper for one create, start or exec. We have its mounts, so nothing is forked to copy them."""
    with connect("lasting") as connection:
        keeper = Keeper(User(quiet=True), "lasting", connection)
        try:
            yield keeper
        finally:
            protocol.close_all(keeper.handles)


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
