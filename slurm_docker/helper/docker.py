"""The four calls that sdockerd makes to the node's Docker, each only because a user has asked for an image."""

import contextlib
import http.client
import json
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from ..common.errors import NotFound, SdockerError
from ..wire.config import Docker

CHUNK = 1024 * 1024


class Stopped(SdockerError):
    """Docker is stopped, or is not installed."""


@contextlib.contextmanager
def _call(docker: Docker, method: str, path: str) -> Iterator[http.client.HTTPResponse]:
    connection = http.client.HTTPConnection("docker")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(docker.timeout_seconds)
        try:
            connection.sock.connect(docker.socket)
            connection.request(method, path)
            response = connection.getresponse()
            if response.status >= 400:
                kind = NotFound if response.status == 404 else SdockerError
                cause = response.read(500).decode(errors="replace").strip()
                raise kind(f"the node's Docker refused: {cause}", "tell the admins")
            yield response
        except (FileNotFoundError, ConnectionError):
            raise Stopped("the node's Docker is not running", "an admin can start it") from None
        except (OSError, http.client.HTTPException) as error:
            raise SdockerError(f"the node's Docker did not answer: {error}", "tell the admins") from None


def inspect(docker: Docker, name: str) -> dict[str, Any] | None:
    try:
        with _call(docker, "GET", f"/images/{quote(name, safe='/:@')}/json") as response:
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
    with _call(docker, "DELETE", f"/images/{quote(tag, safe='/:')}"):
        pass
