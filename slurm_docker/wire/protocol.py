"""Messages between `sdocker` and `sdockerd`: a 4-byte length, then JSON, with descriptors alongside.

A run goes: `run` (a RunRequest), any number of `progress`, `plan`, `handles`, then `task` with the
socket to the shim. Any other request is answered with `done`. `error` can take the place of any answer.
Before it answers, the daemon may ask for a `login`, an `upload`, or which devices are `usable`.
Bulk data goes either way in `data`
messages, each of which is followed by the bytes that it counts.
"""

import array
import json
import os
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import __version__
from ..common.errors import SdockerError

SOCKET = "/run/sdocker/socket"
VERSION = 1
MAX_REQUEST = 256 * 1024
MAX_REPLY = 16 * 1024 * 1024
# Linux passes at most 253 descriptors in one message, and the site and the defaults add mounts.
MAX_MOUNTS = 200
MAX_HANDLES = 250
MAX_CHUNK = 1024 * 1024
LENGTH = struct.Struct("!I")


class Message(NamedTuple):
    kind: str
    body: Any
    fds: list[int]


class Hangup(SdockerError):
    """The other side has gone."""


def encode(kind: str, body: object) -> bytes:
    text = json.dumps({"version": VERSION, "kind": kind, "body": body}, default=vars).encode()
    return LENGTH.pack(len(text)) + text


def decode(text: bytes) -> tuple[str, Any]:
    try:
        message = json.loads(text)
        version, kind, body = message["version"], message["kind"], message["body"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SdockerError("the message is not in sdocker's format") from None
    if version != VERSION or not isinstance(kind, str):
        raise SdockerError(
            f"sdocker and sdockerd speak different protocols ({repr(version)[:20]}, and {VERSION} in {__version__})",
            "use the sdocker that the site installed; after an upgrade, restart sdockerd",
        )
    return kind, body


def send(peer: socket.socket, kind: str, body: object = None, fds: Sequence[int] = ()) -> None:
    data = encode(kind, body)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    try:
        sent = peer.sendmsg([data], rights, socket.MSG_NOSIGNAL)
        if sent < len(data):
            peer.sendall(data[sent:], socket.MSG_NOSIGNAL)
    except OSError as error:
        raise Hangup(f"the connection broke: {error}") from None


def receive(
    peer: socket.socket,
    limit: int,
    seconds: float | None = None,
    max_fds: int = 0,
    check: Callable[[int], None] = lambda _: None,
) -> Message:
    """`seconds` bounds the whole message, against a trickle. `check` sees each descriptor as it arrives."""
    deadline = None if seconds is None else time.monotonic() + seconds
    fds: list[int] = []

    def read(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if deadline is not None:
                peer.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                chunk, more, flags, _ = socket.recv_fds(peer, min(size - len(data), 65536), max_fds - len(fds))
            except TimeoutError:
                raise SdockerError(f"no whole message came within {seconds:g} s") from None
            except OSError as error:
                raise Hangup(f"the connection broke: {error}") from None
            fds.extend(more)
            if flags & socket.MSG_CTRUNC or len(fds) > max_fds:
                raise SdockerError("the message carries too many descriptors")
            for fd in more:
                check(fd)
            if not chunk:
                raise Hangup("the connection closed in the middle of the exchange")
            data += chunk
        return bytes(data)

    try:
        (size,) = LENGTH.unpack(read(LENGTH.size))
        if size > limit:
            raise SdockerError(f"the message has {size} bytes, and the limit is {limit}", "use fewer or shorter mounts")
        return Message(*decode(read(size)), fds)
    except BaseException:
        close_all(fds)
        raise


def send_data(peer: socket.socket, data: bytes, stream: int = 1) -> None:
    for start in range(0, len(data), MAX_CHUNK):
        chunk = data[start : start + MAX_CHUNK]
        send(peer, "data", [stream, len(chunk)])
        try:
            peer.sendall(chunk, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise Hangup(f"the connection broke: {error}") from None


def receive_data(peer: socket.socket, body: Any) -> bytes:
    """The bytes that follow a `data` message."""
    if not (isinstance(body, list) and len(body) == 2 and type(body[1]) is int and 0 < body[1] <= MAX_CHUNK):
        raise SdockerError("the message is not in sdocker's format")
    data = bytearray()
    while len(data) < body[1]:
        try:
            chunk = peer.recv(body[1] - len(data))
        except OSError as error:
            raise Hangup(f"the connection broke: {error}") from None
        if not chunk:
            raise Hangup("the connection closed in the middle of the exchange")
        data += chunk
    return bytes(data)


def send_upload(peer: socket.socket, chunks: Iterable[bytes]) -> None:
    for chunk in chunks:
        send_data(peer, chunk)
    send(peer, "done")


def receive_upload(peer: socket.socket) -> Iterator[bytes]:
    while (message := receive(peer, MAX_REQUEST)).kind == "data":
        yield receive_data(peer, message.body)


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
