"""Creates and starts a container in one step that SIGKILL can't cut in two.

In direct mode nothing outlives the task to clean up after it. A started container ends and removes
itself, but one that was only created would stay. Docker has no call that does both, so both requests
are written at once, and the connection is kept open for Docker even if this process dies.
"""

import http.client
import json
import socket
import time
from typing import Any, BinaryIO
from urllib.parse import quote

from .api import Docker, Refused, explanation_in


def _request(method: str, path: str, body: bytes = b"") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: docker\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def _hold_open(docker: Docker, connection: socket.socket) -> None:
    """Keeps the connection open for a while, even if we die.

    A descriptor in a socket's queue stays open. Docker won't read this one before the events request ends.
    """
    with socket.socket(socket.AF_UNIX) as holder:
        holder.settimeout(docker.seconds)
        holder.connect(docker.socket)
        nothing = quote(json.dumps({"label": ["sdocker.nothing"]}))
        path = f"/v{docker.api_version}/events?until={int(time.time()) + 30}&filters={nothing}"
        # The padding is more than Docker reads ahead.
        holder.sendall(_request("GET", path) + b" " * 16384)
        socket.send_fds(holder, [b" "], [connection.fileno(), holder.fileno()])


def _answer(stream: BinaryIO) -> None:
    status = int(stream.readline().split()[1])
    headers = http.client.parse_headers(stream)
    size = int(stream.readline(), 16) if headers.get("Transfer-Encoding") else int(headers.get("Content-Length", 0))
    body = stream.read(size).decode(errors="replace")
    if headers.get("Transfer-Encoding") and size:
        while stream.readline() not in (b"0\r\n", b""):
            pass
        stream.readline()
    if status >= 400:
        raise Refused(status, explanation_in(body))


def start(docker: Docker, name: str, config: dict[str, Any]) -> None:
    prefix = f"/v{docker.api_version}/containers"
    create = _request("POST", f"{prefix}/create?name={name}", json.dumps(config).encode())
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as stream:
            connection.settimeout(docker.seconds)
            connection.connect(docker.socket)
            _hold_open(docker, connection)
            connection.sendall(create + _request("POST", f"{prefix}/{name}/start"))
            _answer(stream)
            _answer(stream)
    except (OSError, ValueError, IndexError) as error:
        raise docker.unreachable(error, docker.seconds) from None
