"""A container's log, followed across a restart of Docker."""

import calendar
import time
from collections.abc import Callable, Iterator

from ..runtime import containers
from ..runtime.api import Engine, Unreachable, Watch
from ..wire.operations import ReadLogs
from .records import in_docker
from .supervisor import Supervisor

SECOND = 10**9


def _nanoseconds(stamp: bytes) -> int:
    """Of Docker's 2026-01-31T12:00:00.123456789Z."""
    return calendar.timegm(time.strptime(stamp[:19].decode(), "%Y-%m-%dT%H:%M:%S")) * SECOND + int(stamp[20:29])


def _is_over(wanted: ReadLogs, supervisor: Supervisor) -> bool:
    return not wanted.follow or supervisor.has_ended() or 0 < wanted.until <= time.time()


def read(
    engine: Engine, supervisor: Supervisor, wanted: ReadLogs, watch: Watch, waiting: Callable[[], None]
) -> Iterator[tuple[int, bytes]]:
    """Yields the stream's number and its bytes."""
    tail, since, latest = wanted.tail, wanted.since * SECOND, b""
    while True:
        asked, was_running, broke = time.time_ns(), not supervisor.has_ended(), False
        window = containers.LogWindow(wanted.follow, tail, since, wanted.until * SECOND)
        try:
            for stream, stamp, data in containers.logs(engine, in_docker(supervisor.record), window, watch):
                latest = max(latest, stamp)
                yield stream, stamp + b" " + data if wanted.timestamps else data
        except Unreachable:
            if not (wanted.follow and was_running):
                raise
            broke = True
        if not broke and _is_over(wanted, supervisor):
            return
        if latest or tail == 0:
            tail, since = -1, _nanoseconds(latest) + 1 if latest else max(since, asked)
        waiting()
        time.sleep(0.5)
