"""sdockerd's end of one client's connection."""

import contextlib
import fcntl
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import NotFound, OutsideJob, SdockerError
from ..wire import protocol
from ..wire.run import MAX_HANDLES, Handles
from ..wire.store import AgreeOnVersion, FindImage, FoundImage, Version


def refuse(client: socket.socket, error: SdockerError) -> None:
    failure = protocol.Failure(error.message, error.hint, isinstance(error, NotFound), isinstance(error, OutsideJob))
    with contextlib.suppress(protocol.Hangup):
        protocol.send(client, failure)


def _require_path_only(fd: int) -> None:
    """Closing an open file can block on a user's FUSE server, also in a child that we start meanwhile."""
    if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
        raise SdockerError("a handle is an open file, not an O_PATH one")


class Connection:
    """Nothing here has a time limit: the job may be suspended, and a silent client costs only its own user."""

    def __init__(self, client: socket.socket, pidfd: int) -> None:
        """`pidfd` is the caller's, which can hand its socket to a process outside its job."""
        self.socket, self._pidfd = client, pidfd
        self.quiet = False
        self._on_hangup: Callable[[], None] | None = None

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        protocol.send(self.socket, message, fds)

    def progress(self, line: str = "") -> None:
        poller = select.poll()
        poller.register(self.socket, select.POLLRDHUP | select.POLLOUT)
        poller.register(self._pidfd, select.POLLIN)
        events = sum(event for _, event in poller.poll(0))
        if events & ~select.POLLOUT:
            raise protocol.Hangup("the client has gone")
        # A suspended client reads nothing, and must not hold up a pull that others wait for.
        if line and events and not self.quiet:
            self.send(protocol.Progress(line))

    def warn(self, text: str) -> None:
        self.send(protocol.Progress(f"warning: {text}", is_warning=True))

    def login(self, registry: str) -> None:
        """Root never has a user's."""

    def find_image(self, question: FindImage) -> FoundImage:
        self.send(question)
        return protocol.receive(self.socket, protocol.MAX_REQUEST).request(FoundImage)

    def agree(self, question: AgreeOnVersion) -> Version:
        self.send(question)
        return protocol.receive(self.socket, protocol.MAX_REQUEST).request(Version)

    def usable(self, devices: Sequence[str]) -> Sequence[str]:
        self.send(protocol.UsableDevices(tuple(devices)))
        return protocol.receive(self.socket, protocol.MAX_REQUEST).request(protocol.UsableDevices).paths

    def upload(self, image: str = "") -> Iterator[bytes]:
        self.send(protocol.AskUpload(image))
        return protocol.receive_upload(self.socket)

    def image_file(self, name: str) -> tuple[str, int]:
        """The name that the file has now, and a handle on it."""
        self.send(protocol.ImageFile(name))
        frame = protocol.receive(self.socket, protocol.MAX_REQUEST, None, 1, _require_path_only)
        try:
            if not frame.fds:
                raise SdockerError("the image's file came without its handle")
            return frame.request(protocol.ImageFile).name, frame.fds.pop()
        finally:
            protocol.close_all(frame.fds)

    @contextlib.contextmanager
    def handles(self) -> Iterator[tuple[Handles, Sequence[int]]]:
        frame = protocol.receive(self.socket, protocol.MAX_REQUEST, None, MAX_HANDLES, _require_path_only)
        try:
            yield frame.request(Handles), frame.fds
        finally:
            protocol.close_all(frame.fds)

    def data(self, data: bytes, stream: int = 1) -> None:
        protocol.send_data(self.socket, data, stream)

    def on_hangup(self, act: Callable[[], None]) -> None:
        """Also once the caller has ended, or the session has shut the connection down. It replaces an earlier act."""
        is_watched, self._on_hangup = bool(self._on_hangup), act
        if is_watched:
            return
        client, caller = self.socket.dup(), open(os.dup(self._pidfd), "rb", buffering=0)  # noqa: SIM115

        def watch() -> None:
            with client, caller, contextlib.suppress(Exception):
                poller = select.poll()
                poller.register(client, select.POLLRDHUP)
                poller.register(caller, select.POLLIN)
                poller.poll()
                assert self._on_hangup
                self._on_hangup()

        threading.Thread(target=watch, daemon=True).start()
