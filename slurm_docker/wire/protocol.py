"""How `sdocker` and `sdockerd` talk: a 4-byte length, then JSON, with descriptors alongside.

The JSON has a `version`, a `kind`, which is the name of the message's class, and a `body`. A client sends one request,
from run.py or operations.py. Before the answer, sdockerd may send any of the messages that are defined here.
"""

import array
import json
import os
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from .. import __version__
from ..common.errors import NotFound, OutsideJob, SdockerError
from ..common.frozen import dataclass
from . import schema

T = TypeVar("T")
SOCKET = "/run/sdocker/socket"
# It goes up with any change to a request, since those are read strictly.
VERSION = 4
MAX_REQUEST = 256 * 1024
MAX_REPLY = 16 * 1024 * 1024
MAX_CHUNK = 1024 * 1024
LENGTH = struct.Struct("!I")
# In an upload, this stands before the image's config and before each of its uncompressed layers.
PART_SIZE = struct.Struct("!Q")


@dataclass(frozen=True)
class Delegate:
    """From entry.c, in place of a request: see cli/delegated.py. `programs` is the directory that it is in."""

    programs: str


@dataclass(frozen=True)
class Done:
    """The answer to an operation, or the end of an upload."""

    result: object = None


@dataclass(frozen=True)
class Failure:
    """It can take the place of any answer."""

    message: str
    hint: str
    not_found: bool = False
    outside_job: bool = False

    def error(self) -> SdockerError:
        if self.outside_job:
            return OutsideJob(os.environ.get("SLURM_JOB_ID", ""))
        return (NotFound if self.not_found else SdockerError)(self.message, self.hint)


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
class AskUpload:
    """Answered with any number of Data, and then Done. It is a build's context, or else this image of a store's."""

    image: str = ""


@dataclass(frozen=True)
class UsableDevices:
    """Answered with another, which has those of the paths that the client may open."""

    paths: Annotated[tuple[str, ...], 4096]


@dataclass(frozen=True)
class ImageFile:
    """Answered with another, which has the name that the file has now, and comes with a handle on it."""

    name: str


@dataclass(frozen=True)
class Handle:
    """It comes with a descriptor that belongs to the answer."""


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
    """Only sdockerd gets here, as it reads the first message."""
    if version < VERSION:
        return SdockerError(
            f"this sdocker is older than sdockerd {__version__} on {os.uname().nodename}",
            "use the sdocker that the site installed, and start it again",
        )
    return SdockerError(
        f"this sdocker is newer than sdockerd {__version__} on {os.uname().nodename}",
        "after an upgrade, an admin must restart sdockerd; otherwise use the sdocker that the site installed",
    )


def decode(text: bytes) -> tuple[str, Any]:
    try:
        envelope = json.loads(text)
        version, kind, body = envelope["version"], envelope["kind"], envelope["body"]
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

    def __init__(self, peer: socket.socket, seconds: float | None, max_fds: int, check: Callable[[int], None]) -> None:
        self.peer, self.seconds, self.max_fds, self.check = peer, seconds, max_fds, check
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
        if flags & socket.MSG_CTRUNC or len(self.fds) > self.max_fds:
            raise SdockerError("the message carries too many descriptors")
        for fd in more:
            self.check(fd)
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
    check: Callable[[int], None] = lambda _: None,
) -> Frame:
    """`seconds` bounds the whole message, against a trickle. `check` sees each descriptor as it arrives."""
    reader = _Reader(peer, seconds, max_fds, check)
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


def send_data(peer: socket.socket, data: bytes, stream: int = 1) -> None:
    for start in range(0, len(data), MAX_CHUNK):
        chunk = data[start : start + MAX_CHUNK]
        send(peer, Data(stream, len(chunk)))
        _send_bytes(peer, chunk)


def receive_data(peer: socket.socket, data: Data) -> bytes:
    if not 0 < data.size <= MAX_CHUNK:
        raise _malformed()
    return _Reader(peer, None, 0, lambda _: None).read(data.size)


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
