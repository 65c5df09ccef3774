"""Turns a worker's output into an answer."""

import contextlib
import itertools
from collections.abc import Generator, Iterator

from ..common.errors import SdockerError
from . import http
from .http import Stream

TAR = "application/x-tar"
Chunks = Generator[bytes, None, None]


def error_line(error: SdockerError) -> bytes:
    return http.json_line({"errorDetail": {"message": http.words(error)}, "error": http.words(error)})


def _after(first: bytes, rest: Chunks, reports: bool) -> Chunks:
    with contextlib.closing(rest):
        try:
            yield from itertools.chain([first], rest)
        except SdockerError as error:
            if not reports:
                raise
            yield error_line(error)


def archive(chunks: Chunks) -> Stream:
    """Streams a tar archive.

    A failure before the first chunk becomes the answer's status, and a later one cuts the connection.
    """
    return Stream(_after(next(chunks, b""), chunks, reports=False), TAR)


def progress(lines: Chunks) -> Stream:
    """Streams lines of JSON.

    A failure before the first line becomes the answer's status, and a later one the last line.
    """
    return Stream(_after(next(lines, b""), lines, reports=True))


@contextlib.contextmanager
def refusing(kind: type[SdockerError]) -> Iterator[None]:
    """Gives this kind, and so its status, to the errors that have none."""
    try:
        yield
    except SdockerError as error:
        if type(error) is not SdockerError:
            raise
        raise kind(error.message, error.hint) from None
