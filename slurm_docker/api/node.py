"""How the API reaches the job's keeper. It sends the same operations as the command line."""

import contextlib
import functools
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


@functools.cache
def _address() -> str:
    """Returns the keeper's socket. The keeper outlasts us, so it is looked for only once."""
    with connect("lasting") as connection:
        return str(connection.getpeername())


def _connection() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(_address())
    return connection


def ask(operation: Operation[T]) -> T:
    with _connection() as connection:
        return Keeper(connection=connection).hold(operation)


def download(operation: Operation[None]) -> Iterator[bytes]:
    return Keeper(connection=_connection()).download(operation)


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
    with _connection() as connection:
        keeper = Keeper(User(quiet=True), connection=connection)
        try:
            yield keeper
        finally:
            protocol.close_all(keeper.handles)


class Watched(Keeper):
    """For what may take for good. It raises Hangup when the HTTP client has closed its socket both ways."""

    def __init__(self, peer: socket.socket) -> None:
        super().__init__(connection=_connection())
        self._peer = peer

    def _next(self) -> protocol.Frame:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        poller.register(self._peer, select.POLLHUP)
        if self._peer.fileno() in dict(poller.poll()):
            raise protocol.Hangup("the client has gone")
        return super()._next()
