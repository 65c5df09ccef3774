"""Site mode: asks sdockerd. Nothing here imports Docker's SDK or NVML."""

import contextlib
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from ..common.errors import SdockerError, tell
from ..wire import protocol, schema
from ..wire.run import Description, Handles, RunRequest, Started, TaskView
from ..wire.store import AgreeOnVersion, FindImage
from ..wire.values import Finding, Mount, Selection
from .callbacks import User
from .sources import Source

if TYPE_CHECKING:
    from ..wire.operations import Operation

T = TypeVar("T")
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

    def __init__(self, user: User | None = None, connect: Callable[[], socket.socket] = connect) -> None:
        self.user, self._connect = user or User(), connect
        # The descriptors that came with the answers.
        self.handles: list[int] = []

    def _receive(self) -> protocol.Frame:
        try:
            return protocol.receive(self.connection, protocol.MAX_REPLY, max_fds=1)
        except protocol.Hangup:
            raise protocol.Hangup("sdockerd went away before it had answered", "try again") from None

    def _serve(self, frame: protocol.Frame) -> bool:
        """Does what sdockerd asks for on the way to its answer. Returns whether this was such a message."""
        if frame.holds(protocol.Progress):
            progress = schema.load(protocol.Progress, frame.body)
            (tell if progress.is_warning else self.user.progress)(progress.line)
        elif frame.holds(FindImage):
            protocol.send(self.connection, self.user.find_image(schema.load(FindImage, frame.body)))
        elif frame.holds(AgreeOnVersion):
            protocol.send(self.connection, self.user.agree(schema.load(AgreeOnVersion, frame.body)))
        elif frame.holds(protocol.UsableDevices):
            paths = schema.load(protocol.UsableDevices, frame.body).paths
            protocol.send(self.connection, protocol.UsableDevices(tuple(self.user.usable(paths))))
        elif frame.holds(protocol.ImageFile):
            name, handle = self.user.image_file(schema.load(protocol.ImageFile, frame.body).name)
            protocol.send(self.connection, protocol.ImageFile(name), [handle])
            os.close(handle)
        elif frame.holds(protocol.Handle):
            self.handles += frame.fds
        elif frame.holds(protocol.AskUpload):
            # A refusal may be waiting to be read.
            with contextlib.suppress(protocol.Hangup):
                protocol.send_upload(
                    self.connection, self.user.upload(schema.load(protocol.AskUpload, frame.body).image)
                )
        else:
            return False
        return True

    def _next(self) -> protocol.Frame:
        """The answer, or Data."""
        while self._serve(frame := self._receive()):
            pass
        if frame.holds(protocol.Failure):
            raise schema.load(protocol.Failure, frame.body).error()
        return frame

    def _exchange(self, message: object, fds: Sequence[int] = ()) -> protocol.Frame:
        # Here too, a refusal may be waiting.
        with contextlib.suppress(protocol.Hangup):
            protocol.send(self.connection, message, fds)
        return self._next()

    def _data(self, frame: protocol.Frame) -> tuple[bytes, int]:
        header = schema.load(protocol.Data, frame.body)
        return protocol.receive_data(self.connection, header), header.stream

    def ask(self, operation: "Operation[T]", show: Callable[[bytes, int], None] = _show) -> T:
        with connect() as self.connection:
            frame = self._exchange(operation)
            while frame.holds(protocol.Data):
                show(*self._data(frame))
                frame = self._next()
        result: T = schema.load(operation.result_type(), schema.load(protocol.Done, frame.body).result)
        return result

    def download(self, operation: "Operation[None]") -> Iterator[bytes]:
        with connect() as self.connection:
            frame = self._exchange(operation)
            while frame.holds(protocol.Data):
                yield self._data(frame)[0]
                frame = self._next()

    def gpus(self, task: TaskView) -> Selection:
        from ..wire.operations import ListGpus

        return self.ask(ListGpus(task))

    def first_node(self) -> str:
        from ..wire.operations import LocateRankZero

        return self.ask(LocateRankZero())

    def health(self) -> tuple[Finding, ...]:
        from ..wire.operations import CheckHealth

        return self.ask(CheckHealth())

    def plan(self, request: RunRequest) -> Description:
        self.connection = self._connect()
        return schema.load(Description, self._exchange(request).body)

    def start(self, sources: Mapping[Mount, Source | None]) -> tuple[int, Started]:
        """Returns the socket of the monitor that waits for the command."""
        offer = Handles(tuple(source.kind if source else "absent" for source in sources.values()))
        with self.connection:
            answer = self._exchange(offer, [source.fd for source in sources.values() if source])
        return answer.fds[0], schema.load(Started, answer.body)
