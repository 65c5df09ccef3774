"""What a container's processes use. Their cgroups are the task's, so those would count other processes too."""

import contextlib
import glob
import os
from collections.abc import Iterator

from .records import Record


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


def measure(record: Record) -> dict[str, float]:
    ticks = pages = threads = 0
    if shim := record.shim():
        shim.close()
        for pid in _descendants(shim.pid):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                # A monitor has the times of the processes that have ended.
                ticks += sum(map(int, fields[11:15]))
                if int(fields[1]) != shim.pid:
                    pages, threads = pages + int(fields[21]), threads + int(fields[17])
    return {
        "cpu_seconds": ticks / os.sysconf("SC_CLK_TCK"),
        "memory": pages * os.sysconf("SC_PAGE_SIZE"),
        "threads": threads,
    }
