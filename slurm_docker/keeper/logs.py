"""A container's stdio as the keeper has it. The lines go into two files, each with its time and its stream."""

import collections
import contextlib
import datetime
import os
import queue
import select
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..wire import protocol
from ..wire.operations import ReadLogs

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


class Listener:
    """An attached client's share of the output. As in Docker, one that reads slowly holds up the command."""

    def __init__(self) -> None:
        # Each stream's number with some of its bytes, and None at their end.
        self.chunks: queue.Queue[tuple[int, bytes] | None] = queue.Queue(maxsize=32)
        self.has_left = False

    def offer(self, chunk: tuple[int, bytes] | None) -> None:
        while not self.has_left:
            with contextlib.suppress(queue.Full):
                self.chunks.put(chunk, timeout=0.2)
                return


class Log:
    """It lasts as long as its container, and each of that one's starts has new pipes."""

    def __init__(self, path: str, size: int) -> None:
        """It keeps at most `size` bytes. With 0 the output goes only to listeners."""
        self._path = path
        self._size = size
        self._newest = 0
        self._lock = threading.Lock()
        self._stdin: list[int] = []
        self._listeners: list[Listener] = []
        self._pump: threading.Thread | None = None
        # The ends that monitors get, by their streams.
        self.ends: dict[int, int] = {}
        os.makedirs(os.path.dirname(path), exist_ok=True)

    def _stdin_pipe(self) -> list[int]:
        """With the lock held. Returns the end to read, and the end to write unless a client has taken that."""
        self._stdin = self._stdin or [*os.pipe()]
        return self._stdin

    def begin(self, has_stdin: bool) -> None:
        pipes = {stream: os.pipe() for stream in (1, 2)}
        self.ends = {stream: pipe[1] for stream, pipe in pipes.items()}
        with self._lock:
            if has_stdin:
                self.ends[0] = os.dup(self._stdin_pipe()[0])
        for end in self.ends.values():
            # A command that has become another of the image's users may open it again, as /dev/stdout.
            os.fchmod(end, 0o666)
        streams = {pipe[0]: stream for stream, pipe in pipes.items()}
        self._pump = threading.Thread(target=self._copy, args=(streams, self._listeners), daemon=True)
        self._pump.start()

    def stdin(self, is_last_writer: bool) -> list[int]:
        """Returns a new descriptor that leads to the command's stdin, or none if that has been closed."""
        with self._lock:
            ends = self._stdin_pipe()
            if is_last_writer and ends[1:]:
                return [ends.pop()]
            return [os.dup(end) for end in ends[1:]]

    @contextlib.contextmanager
    def listening(self) -> Iterator[Listener]:
        """Listens to the command that runs, or else to the next."""
        listeners = self._listeners
        listener = Listener()
        listeners.append(listener)
        try:
            yield listener
        finally:
            listener.has_left = True
            listeners.remove(listener)

    def append(self, stream: int, lines: list[bytes]) -> None:
        """On a full disk they are lost, and the command goes on."""
        if not self._size:
            return
        now = time.time_ns()
        with self._lock, contextlib.suppress(OSError), open(f"{self._path}.{self._newest}", "ab") as file:
            file.write(b"".join(HEADER.pack(now, stream, len(text)) + text for text in lines))
            if file.tell() > self._size // 2:
                self._newest += 1
                os.unlink(f"{self._path}.{self._newest - 2}")

    def _copy(self, streams: dict[int, int], listeners: list[Listener]) -> None:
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
                for listener in listeners.copy():
                    listener.offer((streams[fd], data))
                if not data:
                    poller.unregister(fd)
                    os.close(fd)
                    del unfinished[fd]
        for listener in listeners.copy():
            listener.offer(None)

    def finish(self) -> None:
        """Waits for the last lines of a command that has ended."""
        with self._lock:
            protocol.close_all([*self.ends.values()])
            protocol.close_all(self._stdin)
            self.ends = {}
        pump, self._pump = self._pump, None
        if pump:
            self._listeners = []
            pump.join(1)

    def remove(self) -> None:
        self.finish()
        for number in (self._newest - 1, self._newest):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._path}.{number}")

    def _lines(self) -> Iterator[Line | None]:
        """Yields None whenever it has caught up."""
        number = max(self._newest - 1, 0)
        offset = 0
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
