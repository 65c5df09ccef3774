"""What a container's processes use. Their cgroups are the task's, so those would count other processes too."""

import contextlib
import glob
import os
from collections.abc import Iterator

from ..wire.container_record import Record
from .supervisor import Supervisor


def _children(pid: int) -> list[int]:
    found: list[int] = []
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError), open(path) as file:
            found += map(int, file.read().split())
    return found


def _descendants(pid: int) -> Iterator[int]:
    waiting, seen = _children(pid), set()
    while waiting:
        if (pid := waiting.pop()) not in seen:
            seen.add(pid)
            waiting += _children(pid)
            yield pid


def measure(record: Record) -> tuple[float, int, int]:
    """The seconds of CPU time, the bytes of memory, and the threads."""
    ticks = pages = threads = 0
    for pid in () if Supervisor(record).has_ended() else _descendants(record.shim_pid):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            # A monitor has the times of the processes that have ended.
            ticks += sum(map(int, fields[11:15]))
            if int(fields[1]) != record.shim_pid:
                pages, threads = pages + int(fields[21]), threads + int(fields[17])
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"), threads
