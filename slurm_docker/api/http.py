"""What a route takes and gives: a request, the three kinds of answer, and errors with Docker's statuses."""

import json
import re
import socket
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..common.errors import AlreadyRunning, Conflict, NotFound, NotRunning, SdockerError

MAX_JSON = 1024 * 1024
JSON = "application/json"
REAL_DOCKER = "`sdocker with-docker COMMAND` gives a program the real Docker"


class BadRequest(SdockerError):
    """The request makes no sense, or asks for what is refused."""


class Forbidden(SdockerError):
    """Docker answers 403 to this."""


class TooLarge(SdockerError):
    """The body is over its limit."""


class Unserved(SdockerError):
    """Docker has this, and sdocker doesn't."""

    def __init__(self, what: str) -> None:
        super().__init__(f"sdocker does not serve {what}", REAL_DOCKER)


# The first that fits holds, and any other error is a 500.
STATUSES = (
    (BadRequest, 400),
    (Forbidden, 403),
    (NotRunning, 409),
    (NotFound, 404),
    (Conflict, 409),
    (AlreadyRunning, 409),
    (TooLarge, 413),
    (Unserved, 501),
)


def words(error: SdockerError) -> str:
    return f"{error.message} (hint: {error.hint})" if error.hint else error.message


@dataclass(frozen=True)
class Response:
    """The body is sent as JSON, unless it is bytes or None."""

    status: int = 200
    body: object = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: SdockerError) -> "Response":
        status = next((status for kind, status in STATUSES if isinstance(error, kind)), 500)
        return cls(status, {"message": words(error)})


@dataclass(frozen=True)
class Stream:
    """The headers go at once, and each chunk as it comes. So whatever can be refused must be refused before.

    An error among the chunks cuts the connection. A generator is closed if the client goes.
    """

    chunks: Iterable[bytes]
    content_type: str = JSON
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Hijack:
    """After the headers, `talk` gets the bare socket, and the bytes that the client has already sent on it."""

    talk: Callable[[socket.socket, bytes], None]
    content_type: str


def json_line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


@dataclass(frozen=True)
class Request:
    method: str
    # Without the version in front.
    path: str
    version: tuple[int, int]
    query: Mapping[str, list[str]]
    # By their names in lower case.
    headers: Mapping[str, str]
    # It has no limit, and can be read once.
    body: Iterator[bytes]
    # The client's, only to be watched for a hang-up.
    peer: socket.socket

    def text(self, name: str, default: str = "") -> str:
        return self.query.get(name, [""])[0] or default

    def flag(self, name: str, default: bool = False) -> bool:
        if name not in self.query:
            return default
        return self.text(name).strip().lower() not in ("", "0", "no", "false", "none")

    def number(self, name: str, default: int = 0) -> int:
        text = self.text(name, str(default))
        if not re.fullmatch(r"-?[0-9]{1,18}", text):
            raise BadRequest(f"{name}={text[:40]} is not a whole number")
        return int(text)

    def filters(self, known: Collection[str]) -> dict[str, list[str]]:
        """Clients write each filter's values as a list, or as the keys of an object."""
        given = _parse(self.text("filters", "{}"), "filters")
        for key, values in given.items():
            if key not in known:
                raise BadRequest(f"invalid filter '{key[:40]}'", f"sdocker knows {', '.join(known)}")
            if not isinstance(values, list | dict) or not all(isinstance(value, str) for value in values):
                raise BadRequest(f"invalid filter '{key}'", "give a list of strings")
        return {key: [*values] for key, values in given.items() if values}

    def json(self) -> dict[str, Any]:
        """Returns the body's object, which is empty if there is no body."""
        data = bytearray()
        for chunk in self.body:
            data += chunk
            if len(data) > MAX_JSON:
                raise TooLarge(f"the request's JSON has more than {MAX_JSON} bytes", "give fewer or shorter values")
        return _parse(bytes(data).strip() or b"{}", "the request's body")


def _parse(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"invalid JSON in {what}: {error}") from None
    if value is not None and not isinstance(value, dict):
        raise BadRequest(f"invalid JSON in {what}: it is no object")
    return value or {}


# A dict or a list stands for a 200 with that JSON, and None for a 204.
Answer = Response | Stream | Hijack | dict[str, Any] | list[Any] | None
Handler = TypeVar("Handler", bound=Callable[..., Answer])


class Routes:
    """A module's routes. A handler gets the request, and then what stands in the path for each {name}.

    @route("GET", "/images/{name}/json")
    def inspect(request: Request, name: str) -> Answer:
    """

    def __init__(self) -> None:
        self._routes: list[tuple[str, re.Pattern[str], Callable[..., Answer]]] = []

    def __call__(self, method: str, path: str) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            # An image's name has slashes.
            self._routes.append((method, re.compile(re.sub(r"\{\w+\}", "(.+)", path)), handler))
            return handler

        return add

    def find(self, request: Request) -> Callable[[], Answer] | None:
        for method, pattern, handler in self._routes:
            if method == request.method and (found := pattern.fullmatch(request.path)):
                names = found.groups()
                return lambda: handler(request, *names)
        return None


def split_target(target: str) -> tuple[str, tuple[int, int] | None, dict[str, list[str]]]:
    """Returns the path without its version, the version if it has one, and the query."""
    quoted, _, query = target.partition("?")
    path = urllib.parse.unquote(quoted)
    values = urllib.parse.parse_qs(query, keep_blank_values=True)
    if "\0" in path or any("\0" in value for each in values.values() for value in each):
        raise BadRequest("the request's address has a NUL")
    if found := re.fullmatch(r"/v([0-9]{1,4})\.([0-9]{1,4})(/.*)", path):
        return found[3], (int(found[1]), int(found[2])), values
    return path, None, values
