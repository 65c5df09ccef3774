"""A container's log: its lines, each with its time and its stream, in at most two files."""

import collections
import contextlib
import datetime
import os
import select
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..wire.operations import ReadLogs

FILE_SIZE = 50 * 10**6
# As in Docker, a longer line is logged in parts.
MAX_LINE = 16 * 1024
HEADER = struct.Struct("=qBI")
SECOND = 10**9


class Line(NamedTuple):
    nanoseconds: int
    stream: int
    text: bytes

    def stamped(self) -> bytes:
        moment = datetime.datetime.fromtimestamp(self.nanoseconds // SECOND, datetime.timezone.utc)
        return f"{moment:%Y-%m-%dT%H:%M:%S}.{self.nanoseconds % SECOND:09}Z ".encode() + self.text


class Log:
    def __init__(self, path: str) -> None:
        self._path = path
        self._newest = 0
        self._lock = threading.Lock()
        os.makedirs(os.path.dirname(path), exist_ok=True)
        pipes = {stream: os.pipe() for stream in (1, 2)}
        # The ends that monitors write to, by their streams.
        self.ends = {stream: pipe[1] for stream, pipe in pipes.items()}
        for end in self.ends.values():
            # A command that has become another of the image's users may open it again, as /dev/stdout.
            os.fchmod(end, 0o666)
        streams = {pipe[0]: stream for stream, pipe in pipes.items()}
        self._pump = threading.Thread(target=self._copy, args=(streams,), daemon=True)
        self._pump.start()

    def append(self, stream: int, lines: list[bytes]) -> None:
        """On a full disk they are lost, and the command goes on."""
        now = time.time_ns()
        with self._lock, contextlib.suppress(OSError), open(f"{self._path}.{self._newest}", "ab") as file:
            file.write(b"".join(HEADER.pack(now, stream, len(text)) + text for text in lines))
            if file.tell() > FILE_SIZE:
                self._newest += 1
                os.unlink(f"{self._path}.{self._newest - 2}")

    def _copy(self, streams: dict[int, int]) -> None:
        poller = select.poll()
        for fd in streams:
            poller.register(fd, select.POLLIN)
        unfinished = dict.fromkeys(streams, b"")
        while unfinished:
            for fd, _ in poller.poll():
                data = os.read(fd, 65536)
                *whole, rest = (unfinished[fd] + data).split(b"\n")
                lines = [text + b"\n" for text in whole]
                unfinished[fd] = rest
                if rest and (len(rest) >= MAX_LINE or not data):
                    lines.append(rest)
                    unfinished[fd] = b""
                self.append(streams[fd], lines)
                if not data:
                    poller.unregister(fd)
                    os.close(fd)
                    del unfinished[fd]

    def finish(self) -> None:
        """Waits for the last lines of a container that has ended."""
        for end in self.ends.values():
            os.close(end)
        self._pump.join(1)

    def remove(self) -> None:
        for number in (self._newest - 1, self._newest):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._path}.{number}")

    def _lines(self) -> Iterator[Line | None]:
        """Yields None whenever it has caught up."""
        number, offset = max(self._newest - 1, 0), 0
        while True:
            is_complete = number < self._newest
            with contextlib.suppress(FileNotFoundError), open(f"{self._path}.{number}", "rb") as file:
                file.seek(offset)
                while len(header := file.read(HEADER.size)) == HEADER.size:
                    nanoseconds, stream, size = HEADER.unpack(header)
                    if len(text := file.read(size)) < size:
                        break
                    offset = file.tell()
                    yield Line(nanoseconds, stream, text)
            if is_complete:
                number, offset = number + 1, 0
            else:
                yield None

    def read(self, wanted: ReadLogs, ends_within: Callable[[float], bool]) -> Iterator[Line]:
        """`ends_within` waits at most so many seconds for the container's end."""
        lines = self._lines()

        def present() -> Iterator[Line]:
            for line in iter(lines.__next__, None):
                seconds = line.nanoseconds / SECOND
                if wanted.since <= seconds and not 0 < wanted.until < seconds:
                    yield line

        yield from present() if wanted.tail < 0 else collections.deque(present(), wanted.tail)
        is_over = not wanted.follow
        while not is_over:
            is_over = ends_within(0.05) or 0 < wanted.until <= time.time()
            yield from present()
