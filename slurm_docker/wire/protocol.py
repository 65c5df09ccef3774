"""How `sdocker` talks to a keeper and to `sdockerd`: a 4-byte length, then JSON, with descriptors alongside.

The JSON has a `version`, a `kind`, which is the name of the message's class, and a `body`. A client sends one request.
Before the answer, a keeper may send any of the messages that are defined here.
"""

import array
import json
import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from .. import __version__
from ..common import errors
from ..common.errors import OutsideJob, SdockerError
from ..common.frozen import dataclass
from . import schema

T = TypeVar("T")
SOCKET = "/run/sdocker/socket"
# It goes up with any change to a request, since those are read strictly.
VERSION = 5
MAX_REQUEST = 256 * 1024
MAX_REPLY = 16 * 1024 * 1024
MAX_CHUNK = 1024 * 1024
LENGTH = struct.Struct("!I")


@dataclass(frozen=True)
class Delegate:
    """From entry.c, in place of a request: see cli/delegated.py."""


@dataclass(frozen=True)
class Done:
    """The answer to an operation, or the end of an upload."""

    result: object = None


@dataclass(frozen=True)
class Failure:
    """It can take the place of any answer."""

    message: str
    hint: str
    # The name of the error's class, so that a client can tell one kind from another.
    kind: str = ""

    @classmethod
    def of(cls, error: SdockerError) -> "Failure":
        return cls(error.message, error.hint, type(error).__name__)

    def error(self) -> SdockerError:
        kind = vars(errors).get(self.kind)
        if kind is OutsideJob:
            return OutsideJob(os.environ.get("SLURM_JOB_ID", ""))
        if not (isinstance(kind, type) and issubclass(kind, SdockerError)):
            kind = SdockerError
        return kind(self.message, self.hint)


@dataclass(frozen=True)
class Progress:
    line: str
    is_warning: bool = False


@dataclass(frozen=True)
class Data:
    """The bytes that it counts follow it."""

    stream: int
    size: int


@dataclass(frozen=True)
class AskInventory:
    """Answered with the Inventory that NVML gives under the task's own device filter."""


@dataclass(frozen=True)
class UsableDevices:
    """Answered with another, which has those of the paths that the client may open."""

    paths: Annotated[tuple[str, ...], 4096]


@dataclass(frozen=True)
class AskImage:
    """Answered with the Image that the request names, and with a descriptor of each of its parts."""


@dataclass(frozen=True)
class Handle:
    """It comes with descriptors that belong to the answer."""


class Frame(NamedTuple):
    kind: str
    body: Any
    fds: list[int]

    def holds(self, kind: type) -> bool:
        return self.kind == kind.__name__

    def request(self, kind: type[T]) -> T:
        """What a client has sent."""
        if not self.holds(kind):
            raise SdockerError(f"expected {kind.__name__}, not {self.kind[:40]!r}")
        return schema.load_strictly(kind, self.body)


class Hangup(SdockerError):
    """The other side has gone."""


def _malformed() -> SdockerError:
    return SdockerError("the message is not in sdocker's format")


def encode(message: object) -> bytes:
    envelope = {"version": VERSION, "kind": type(message).__name__, "body": message}
    if isinstance(message, Failure):
        # Every release can read this form, and so can be told that it is too old or too new.
        envelope |= {"version": 1, "kind": "error"}
    text = schema.encode(envelope)
    return LENGTH.pack(len(text)) + text


def _other_release(version: int) -> SdockerError:
    """Only a keeper or sdockerd gets here, as they read the first message."""
    age = "older" if version < VERSION else "newer"
    return SdockerError(
        f"this sdocker is {age} than the sdocker {__version__} that serves the job on {os.uname().nodename}",
        "use the sdocker that the site installed, in a new job; after an upgrade, an admin must restart sdockerd",
    )


def decode(text: bytes) -> tuple[str, Any]:
    try:
        envelope = json.loads(text)
        version = envelope["version"]
        kind = envelope["kind"]
        body = envelope["body"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise _malformed() from None
    if type(version) is not int or not isinstance(kind, str):
        raise _malformed()
    if (version, kind) == (1, "error"):
        return Failure.__name__, body
    if version != VERSION:
        raise _other_release(version)
    return kind, body


def _send_bytes(peer: socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    try:
        sent = peer.sendmsg([data], rights, socket.MSG_NOSIGNAL)
        if sent < len(data):
            peer.sendall(data[sent:], socket.MSG_NOSIGNAL)
    except OSError as error:
        raise Hangup(f"the connection broke: {error}") from None


def send(peer: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    _send_bytes(peer, encode(message), fds)


class _Reader:
    """Gathers the descriptors that come with the bytes."""

    def __init__(self, peer: socket.socket, seconds: float | None, max_fds: int) -> None:
        self.peer = peer
        self.seconds = seconds
        self.max_fds = max_fds
        self.started = time.monotonic()
        self.fds: list[int] = []

    def _some(self, size: int) -> bytes:
        if self.seconds is not None:
            self.peer.settimeout(max(self.started + self.seconds - time.monotonic(), 0.001))
        try:
            chunk, more, flags, _ = socket.recv_fds(self.peer, size, self.max_fds - len(self.fds))
        except TimeoutError:
            raise SdockerError(f"no whole message came within {self.seconds:g} s") from None
        except OSError as error:
            raise Hangup(f"the connection broke: {error}") from None
        self.fds += more
        for fd in more:
            os.set_inheritable(fd, False)
        if flags & socket.MSG_CTRUNC or len(self.fds) > self.max_fds:
            raise SdockerError("the message carries too many descriptors")
        if not chunk:
            raise Hangup("the connection closed in the middle of the exchange")
        return chunk

    def read(self, size: int) -> bytes:
        data = bytearray()
        try:
            while len(data) < size:
                data += self._some(min(size - len(data), MAX_REQUEST))
        except BaseException:
            close_all(self.fds)
            raise
        return bytes(data)


def receive(
    peer: socket.socket,
    limit: int,
    seconds: float | None = None,
    max_fds: int = 0,
) -> Frame:
    """`seconds` bounds the whole message, against a trickle."""
    reader = _Reader(peer, seconds, max_fds)
    try:
        (size,) = LENGTH.unpack(reader.read(LENGTH.size))
        if size > limit:
            raise SdockerError(
                f"the message has {size} bytes, and the limit is {limit}", "give fewer or shorter values"
            )
        return Frame(*decode(reader.read(size)), reader.fds)
    except BaseException:
        close_all(reader.fds)
        raise


def receive_fds(peer: socket.socket, count: int) -> list[int]:
    """Returns those that come with the next byte."""
    reader = _Reader(peer, None, count)
    reader.read(1)
    return reader.fds


def send_data(peer: socket.socket, data: bytes, stream: int = 1) -> None:
    for start in range(0, len(data), MAX_CHUNK):
        chunk = data[start : start + MAX_CHUNK]
        send(peer, Data(stream, len(chunk)))
        _send_bytes(peer, chunk)


def receive_data(peer: socket.socket, data: Data) -> bytes:
    if not 0 < data.size <= MAX_CHUNK:
        raise _malformed()
    return _Reader(peer, None, 0).read(data.size)


def send_upload(peer: socket.socket, chunks: Iterable[bytes]) -> None:
    for chunk in chunks:
        send_data(peer, chunk)
    send(peer, Done())


def receive_upload(peer: socket.socket) -> Iterator[bytes]:
    while not (frame := receive(peer, MAX_REQUEST)).holds(Done):
        yield receive_data(peer, frame.request(Data))


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
