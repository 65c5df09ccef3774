"""The four calls that sdockerd makes to the node's Docker, each only because a user has asked for an image."""

import contextlib
import json
import socket
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import quote

from ..common.errors import NotFound, SdockerError
from ..wire.config import Docker

CHUNK = 1024 * 1024


class Stopped(SdockerError):
    """Docker is stopped, or is not installed."""


@contextlib.contextmanager
def _call(docker: Docker, method: str, path: str) -> Iterator[IO[bytes]]:
    """Yields the body of the answer. In HTTP/1.0 that simply ends with the connection.

    Not by http.client, whose first use in a fork would add milliseconds to every start of a container.
    """
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answer:
        connection.settimeout(docker.timeout_seconds)
        try:
            connection.connect(docker.socket)
            connection.sendall(f"{method} {quote(path, safe='/:@')} HTTP/1.0\r\nHost: docker\r\n\r\n".encode())
            status = answer.readline().split()[1:2]
            if not status:
                raise ConnectionResetError
            while answer.readline().strip():
                pass
            if status != [b"200"]:
                kind = NotFound if status == [b"404"] else SdockerError
                cause = answer.read(500).decode(errors="replace").strip()
                raise kind(f"the node's Docker refused: {cause}", "tell the admins")
            yield answer
        except (FileNotFoundError, ConnectionError):
            raise Stopped("the node's Docker is not running", "an admin can start it") from None
        except OSError as error:
            raise SdockerError(f"the node's Docker did not answer: {error}", "tell the admins") from None


def inspect(docker: Docker, name: str) -> dict[str, Any] | None:
    try:
        with _call(docker, "GET", f"/images/{name}/json") as response:
            return dict(json.load(response))
    except NotFound:
        return None


def listing(docker: Docker) -> list[dict[str, Any]]:
    with _call(docker, "GET", "/images/json") as response:
        return list(json.load(response))


def save(docker: Docker, image_id: str) -> Iterator[bytes]:
    """By its ID, so that the archive has none of the image's names."""
    with _call(docker, "GET", f"/images/{image_id}/get") as response:
        while chunk := response.read(CHUNK):
            yield chunk


def untag(docker: Docker, tag: str) -> None:
    """With its last tag the image goes too."""
    with _call(docker, "DELETE", f"/images/{tag}"):
        pass
