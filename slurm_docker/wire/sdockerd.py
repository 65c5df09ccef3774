"""Asks sdockerd, on a node where the site runs it."""

import collections
import contextlib
import os
import socket
import struct
import time
from collections.abc import Iterator

from ..common.errors import SdockerError
from . import protocol, schema
from . import site as requests
from .values import IdMaps

# Long enough for `systemctl restart`.
PATIENCE_SECONDS = 4
# For starts that ask at the same time.
MAX_SPARES = 4
# Inside a user namespace, root shows as nobody.
ROOT_UIDS = (0, 65534)


class Down(SdockerError):
    """sdockerd is set up on this node, but does not answer."""

    def __init__(self) -> None:
        message = f"sdockerd is not running on {os.uname().nodename}"
        super().__init__(message, "an admin can start it: systemctl start sdockerd")


def is_installed() -> bool:
    """Whether sdockerd has run since the node booted, even if it is down just now."""
    return os.path.isdir(requests.KEEPERS)


def _connect() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(protocol.SOCKET)
    except OSError as error:
        connection.close()
        raise protocol.Hangup(f"can't connect: {error.strerror}") from None
    _, uid, _ = struct.unpack("=iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if uid not in ROOT_UIDS:
        connection.close()
        raise SdockerError(f"{protocol.SOCKET} is not root's", "tell the admins")
    return connection


def _receive(connection: socket.socket) -> protocol.Frame:
    frame = protocol.receive(connection, protocol.MAX_REPLY, max_fds=1)
    if frame.holds(protocol.Failure):
        raise schema.load(protocol.Failure, frame.body).error()
    return frame


def _patience() -> float:
    """An sdockerd that is stopped removes its socket, so the directory tells whether that was long ago."""
    with contextlib.suppress(OSError):
        if not os.path.exists(protocol.SOCKET):
            return min(PATIENCE_SECONDS, os.stat(requests.RUN).st_mtime + PATIENCE_SECONDS - time.time())
    return PATIENCE_SECONDS


@contextlib.contextmanager
def _answer(request: object) -> Iterator[tuple[socket.socket, protocol.Frame]]:
    """Asks again if sdockerd goes away before it has answered."""
    deadline = None
    while True:
        with contextlib.ExitStack() as stack:
            try:
                connection = stack.enter_context(_connect())
                # A refusal may be waiting to be read.
                with contextlib.suppress(protocol.Hangup):
                    protocol.send(connection, request)
                frame = _receive(connection)
            except protocol.Hangup:
                deadline = deadline or time.monotonic() + _patience()
                if time.monotonic() > deadline or not is_installed():
                    raise Down from None
            else:
                yield connection, frame
                return
        time.sleep(0.1)


class _Spare:
    """Connections that sdockerd's forks still listen to. Using one again spares a start the fork."""

    def __init__(self) -> None:
        self._is_wanted = False
        self._held: collections.deque[tuple[socket.socket, float]] = collections.deque()

    def want(self) -> None:
        """Keeps connections from now on. That pays for a keeper, which asks again and again."""
        self._is_wanted = True
        os.register_at_fork(after_in_child=self._held.clear)

    def open(self) -> None:
        """Has sdockerd fork now, while we do other things."""
        with contextlib.suppress(SdockerError), _connect() as connection:
            self.keep(connection)

    def keep(self, connection: socket.socket) -> None:
        if self._is_wanted and len(self._held) < MAX_SPARES:
            self._held.append((connection.dup(), time.monotonic() + requests.REQUEST_SECONDS / 2))

    def ask(self, request: object) -> protocol.Frame | None:
        """Returns None if a new connection is needed."""
        with contextlib.suppress(IndexError, protocol.Hangup):
            connection, until = self._held.pop()
            with connection:
                # Later, sdockerd's complaint about the silence may be waiting.
                if time.monotonic() < until:
                    protocol.send(connection, request)
                    frame = _receive(connection)
                    self.keep(connection)
                    return frame
        return None


spare = _Spare()


def ask(request: object) -> object:
    """Returns the result as JSON has it."""
    is_recurring = isinstance(request, requests.RECURRING)
    if not (is_recurring and (frame := spare.ask(request))):
        with _answer(request) as (connection, frame):
            if is_recurring:
                spare.keep(connection)
    return schema.load(protocol.Done, frame.body).result


def download(request: object) -> Iterator[bytes]:
    with _answer(request) as (connection, frame):
        while frame.holds(protocol.Data):
            yield protocol.receive_data(connection, schema.load(protocol.Data, frame.body))
            frame = _receive(connection)


def start_keeper() -> bool:
    """Returns once the job's keeper takes connections, or False if the job has no extern step."""
    return bool(ask(requests.StartKeeper()))


def make_namespace() -> tuple[int, IdMaps]:
    """Returns a new user namespace that maps the caller's ids, groups and range, each to itself."""
    with _answer(requests.MakeNamespace()) as (_, frame):
        os.set_inheritable(frame.fds[0], False)
        return frame.fds[0], schema.load(IdMaps, schema.load(protocol.Done, frame.body).result)


def audit(line: requests.AppendAudit) -> None:
    ask(line)
