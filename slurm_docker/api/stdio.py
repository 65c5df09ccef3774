"""A command's stdio on a client's connection: Docker's frames, and the copying of stdin."""

import contextlib
import functools
import itertools
import os
import socket
import struct
import threading
from collections.abc import Callable

from ..task import attachment
from . import answers
from .http import BadRequest, Request

NULL = os.open(os.devnull, os.O_RDWR)
FRAME = struct.Struct("!BxxxI")


def content_type(request: Request, is_raw: bool) -> str:
    kind = "raw" if is_raw or request.version < (1, 42) else "multiplexed"
    return f"application/vnd.docker.{kind}-stream"


def framed(data: bytes, stream: int, is_raw: bool) -> bytes:
    return data if is_raw else FRAME.pack(stream, len(data)) + data


def detach_keys(text: str) -> bytes:
    with answers.refusing(BadRequest):
        return attachment.parse_keys(text or "ctrl-p,ctrl-q")


def hang_up(peer: socket.socket) -> None:
    """Ends the connection. Unlike `close`, this also wakes the threads that use the socket."""
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def feed(peer: socket.socket, early: bytes, fd: int, keys: bytes, at_end: Callable[[], None] = lambda: None) -> None:
    """Copies what the client sends to `fd` in a thread, and closes that. At the keys it ends the connection."""
    # The connection's own thread may close its socket, whose number another client may then get.
    own = peer.dup()

    def copy() -> None:
        with own:
            chunks = itertools.chain([early], iter(functools.partial(own.recv, 65536), b""))
            if attachment.copy_stdin(chunks, fd, keys):
                hang_up(own)
            at_end()

    threading.Thread(target=copy, daemon=True).start()
