"""HTTP on one client's socket."""

import contextlib
import fcntl
import select
import socket
import struct
import termios
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from http import HTTPStatus

import h11

from ..common.errors import SdockerError
from . import http, system
from .http import Answer, BadRequest, Hijack, Request, Response, Stream

# The longest that a client may pause within a request. Between requests it may pause for good.
STALL_SECONDS = 300
MAX_HEAD = 256 * 1024
HEADERS = {"Api-Version": system.API_VERSION, "Ostype": "linux", "Server": f"Docker/{system.DOCKER_VERSION} (linux)"}


def _await_reading(peer: socket.socket) -> None:
    """Waits until the client has taken all that was sent, or for a few seconds.

    docker-py reads the headers through a buffer and the stream without it, and so loses what comes with the headers.
    """
    poller = select.poll()
    poller.register(peer, select.POLLHUP)
    pause = 0.0001
    deadline = time.monotonic() + 10
    while struct.unpack("i", fcntl.ioctl(peer, termios.TIOCOUTQ, bytes(4)))[0]:
        if poller.poll(0) or time.monotonic() > deadline:
            return
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)


class Connection:
    def __init__(self, peer: socket.socket, answer: Callable[[Request], Answer]) -> None:
        self._peer = peer
        self._answer = answer
        self._state = h11.Connection(h11.SERVER, MAX_HEAD)
        self._is_head = False

    def _next(self) -> object:
        while (event := self._state.next_event()) is h11.NEED_DATA:
            if self._state.they_are_waiting_for_100_continue:
                self._send(h11.InformationalResponse(status_code=100, headers=[]))
            if self._state.their_state is not h11.IDLE or self._state.trailing_data[0]:
                poller = select.poll()
                poller.register(self._peer, select.POLLIN)
                if not poller.poll(STALL_SECONDS * 1000):
                    raise BadRequest(f"the rest of the request did not come within {STALL_SECONDS} s")
            self._state.receive_data(self._peer.recv(256 * 1024))
        return event

    def _body(self) -> Iterator[bytes]:
        try:
            while self._state.their_state is h11.SEND_BODY:
                if isinstance(event := self._next(), h11.Data):
                    yield bytes(event.data)
        except h11.RemoteProtocolError as error:
            raise BadRequest(f"the request's body is broken: {error}") from None

    def _send(self, *events: h11.Event) -> None:
        self._peer.sendall(b"".join(self._state.send(event) or b"" for event in events))

    def _head(self, status: int, headers: Mapping[str, str]) -> h11.Response:
        lines = [*{**HEADERS, **headers}.items()]
        return h11.Response(status_code=status, headers=lines, reason=HTTPStatus(status).phrase)

    def _respond(self, response: Response) -> None:
        body = response.body
        headers = {**response.headers}
        if body is None:
            body = b""
        elif not isinstance(body, bytes):
            body = http.json_line(body)
            headers["Content-Type"] = http.JSON
        if response.status not in (204, 304):
            headers["Content-Length"] = str(len(body))
        data = [h11.Data(body)] if body and not self._is_head else []
        self._send(self._head(response.status, headers), *data, h11.EndOfMessage())

    def _stream(self, stream: Stream) -> None:
        try:
            self._send(self._head(200, {"Content-Type": stream.content_type, **stream.headers}))
            for chunk in filter(None, stream.chunks):
                self._send(h11.Data(chunk))
            self._send(h11.EndOfMessage())
        finally:
            if isinstance(stream.chunks, Generator):
                stream.chunks.close()

    def _hijack(self, hijack: Hijack, upgrades: bool) -> None:
        """Hands the socket over. What follows these headers is no HTTP, so they are not h11's to send."""
        lines = ["HTTP/1.1 101 UPGRADED", "Connection: Upgrade", "Upgrade: tcp"] if upgrades else ["HTTP/1.1 200 OK"]
        lines.append(f"Content-Type: {hijack.content_type}")
        # `talk` has to run in any case, since it tidies up.
        with contextlib.suppress(OSError):
            self._peer.sendall("\r\n".join([*lines, "", ""]).encode())
            _await_reading(self._peer)
        hijack.talk(self._peer, self._state.trailing_data[0])

    def _handle(self, event: h11.Request) -> Answer:
        try:
            path, version, query = http.split_target(event.target.decode())
            headers = {name.decode(): value.decode("latin-1") for name, value in event.headers}
            method = event.method.decode()
            return self._answer(Request(method, path, system.agreed(version), query, headers, self._body(), self._peer))
        except SdockerError as error:
            return Response.of(error)
        except Exception as error:
            traceback.print_exc()
            return Response.of(SdockerError(f"sdocker's API failed: {error!r}", "the keeper's log has more"))

    def _serve_one(self) -> bool:
        """Returns whether another request may follow."""
        event = self._next()
        if not isinstance(event, h11.Request):
            return False
        self._is_head = event.method == b"HEAD"
        answer = self._handle(event)
        if isinstance(answer, Stream):
            self._stream(answer)
        # A client that is still sending reads no answer.
        with contextlib.suppress(BadRequest, OSError):
            for _ in self._body():
                pass
        if isinstance(answer, Hijack):
            self._hijack(answer, upgrades=b"upgrade" in dict(event.headers))
            return False
        if isinstance(answer, Response):
            self._respond(answer)
        elif not isinstance(answer, Stream):
            self._respond(Response(204 if answer is None else 200, answer))
        return self._state.our_state is h11.DONE and self._state.their_state is h11.DONE

    def serve(self) -> None:
        with contextlib.suppress(OSError, SdockerError, h11.LocalProtocolError):
            try:
                while self._serve_one():
                    self._state.start_next_cycle()
            except h11.RemoteProtocolError as error:
                self._respond(Response(error.error_status_hint, {"message": f"this is not HTTP: {error}"}))
