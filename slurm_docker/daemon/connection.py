"""sdockerd's end of one client's connection."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import NotFound, SdockerError
from ..wire import protocol, schema
from ..wire.values import Login


def refuse(connection: socket.socket, error: SdockerError) -> None:
    with contextlib.suppress(protocol.Hangup):
        body = {"message": error.message, "hint": error.hint, "not_found": isinstance(error, NotFound)}
        protocol.send(connection, "error", body)


class Connection:
    """Nothing here has a time limit: the job may be suspended, and a silent client costs only its own user."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.quiet = False
        # The caller's. It can hand its socket to a process outside its job.
        self.pidfd = -1

    def progress(self, line: str = "") -> None:
        poller = select.poll()
        poller.register(self.connection, select.POLLRDHUP | select.POLLOUT)
        events = sum(event for _, event in poller.poll(0))
        if events & ~select.POLLOUT:
            raise protocol.Hangup("the client has gone")
        # A suspended client reads nothing, and must not hold up a pull that others wait for.
        if line and events and not self.quiet:
            protocol.send(self.connection, "progress", line)

    def login(self, registry: str) -> Login | None:
        protocol.send(self.connection, "login", registry)
        body = protocol.receive(self.connection, protocol.MAX_REQUEST).body
        return None if body is None else schema.load(Login, body)

    def usable(self, devices: Sequence[str]) -> Sequence[str]:
        protocol.send(self.connection, "usable", devices)
        return schema.load(tuple[str, ...], protocol.receive(self.connection, protocol.MAX_REQUEST).body)

    def upload(self) -> Iterator[bytes]:
        protocol.send(self.connection, "upload")
        return protocol.receive_upload(self.connection)

    def data(self, data: bytes, stream: int = 1) -> None:
        protocol.send_data(self.connection, data, stream)

    def on_hangup(self, act: Callable[[], None]) -> None:
        """Also once the caller has ended, or the session has shut the connection down."""
        connection, caller = self.connection.dup(), open(os.dup(self.pidfd), "rb", buffering=0)  # noqa: SIM115

        def watch() -> None:
            with connection, caller, contextlib.suppress(Exception):
                poller = select.poll()
                poller.register(connection, select.POLLRDHUP)
                poller.register(caller, select.POLLIN)
                poller.poll()
                act()

        threading.Thread(target=watch, daemon=True).start()
