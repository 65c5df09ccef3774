"""Site mode: asks sdockerd. Nothing here imports Docker's SDK or NVML."""

import contextlib
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..common.errors import NotFound, SdockerError
from ..plan.model import Plan
from ..wire import protocol, schema
from ..wire.run import RunRequest, Started, TaskView
from ..wire.values import Finding, Mount, Selection
from .callbacks import User
from .sources import Source

# Long enough for `systemctl restart`.
PATIENCE_SECONDS = 4


def needs_daemon(what: str) -> SdockerError:
    return SdockerError(
        f"{what} needs sdockerd, and this is direct mode",
        "here a container ends and goes with its command; the admins can run `sdocker admin install`",
    )


def connect() -> socket.socket:
    deadline = time.monotonic() + PATIENCE_SECONDS * os.path.isdir(os.path.dirname(protocol.SOCKET))
    while True:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(protocol.SOCKET)
        except OSError:
            connection.close()
            if time.monotonic() < deadline:
                time.sleep(0.1)
                continue
            raise SdockerError(
                f"sdockerd is not running on {os.uname().nodename}, and you may not use Docker directly",
                "an admin can start it: systemctl start sdockerd",
            ) from None
        if struct.unpack("=iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] not in (0, 65534):
            raise SdockerError(f"{protocol.SOCKET} is not root's", "tell the admins")
        return connection


def _show(data: bytes, stream: int) -> None:
    file = sys.stderr if stream == 2 else sys.stdout
    file.buffer.write(data)
    file.flush()


class Site:
    mode = "site"

    def __init__(self, user: User | None = None) -> None:
        self.user = user or User()

    def _replies(self, kind: str, body: object, fds: Sequence[int] = ()) -> Iterator[protocol.Message]:
        """Yields the data, with its stream and bytes as the body, and the answer. It answers the daemon's questions."""
        # A refusal may be waiting to be read.
        with contextlib.suppress(protocol.Hangup):
            protocol.send(self.connection, kind, body, fds)
        while True:
            try:
                message = protocol.receive(self.connection, protocol.MAX_REPLY, max_fds=1)
            except protocol.Hangup:
                raise protocol.Hangup("sdockerd went away before it had answered", "try again") from None
            if message.kind == "error":
                error = NotFound if message.body.get("not_found") else SdockerError
                raise error(message.body["message"], message.body["hint"])
            if message.kind == "progress":
                self.user.progress(message.body)
            elif message.kind == "login":
                protocol.send(self.connection, "login", self.user.login(message.body))
            elif message.kind == "usable":
                protocol.send(self.connection, "usable", self.user.usable(message.body))
            elif message.kind == "upload":
                with contextlib.suppress(protocol.Hangup):
                    protocol.send_upload(self.connection, self.user.upload())
            elif message.kind == "data":
                yield message._replace(body=(protocol.receive_data(self.connection, message.body), message.body[0]))
            else:
                yield message
                return

    def ask(self, kind: str, body: object = None, show: Callable[[bytes, int], None] = _show) -> Any:
        with connect() as self.connection:
            for message in self._replies(kind, body):
                if message.kind == "data":
                    show(*message.body)
            return message.body

    def download(self, kind: str, body: object) -> Iterator[bytes]:
        with connect() as self.connection:
            yield from (message.body[0] for message in self._replies(kind, body) if message.kind == "data")

    def gpus(self, task: TaskView) -> Selection:
        return schema.load(Selection, self.ask("gpus", task))

    def health(self) -> tuple[Finding, ...]:
        return tuple(schema.load(Finding, entry) for entry in self.ask("health"))

    def plan(self, request: RunRequest) -> Plan:
        self.connection = connect()
        return schema.load(Plan, next(self._replies("run", request)).body)

    def start(self, plan: Plan, sources: Mapping[Mount, Source | None]) -> tuple[int, Started]:
        """Returns the socket of the monitor that waits for the command."""
        kinds = ["absent" if s is None else "directory" if s.is_directory else "file" for s in sources.values()]
        with self.connection:
            answer = next(self._replies("handles", {"sources": kinds}, [s.fd for s in sources.values() if s]))
        return answer.fds[0], schema.load(Started, answer.body)
