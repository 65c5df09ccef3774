"""Finds a container's processes, and measures them. Their cgroups are their tasks', which have other processes too."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from ..common import kernel, mountinfo
from ..launcher import PROGRAM


def fields(path: str) -> list[bytes]:
    """Returns those of a process's `stat` that follow its name, so the first is its state."""
    return kernel.read(f"{path}/stat").rpartition(b")")[2].split()


def _children(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                yield from map(int, kernel.read(f"/proc/{pid}/task/{thread}/children").split())


def descendants(pids: Iterable[int]) -> set[int]:
    found: set[int] = set()
    waiting = [*pids]
    while waiting:
        new = {*_children(waiting.pop())} - found
        found |= new
        waiting += new
    return found


def oldest_first(pids: Iterable[int]) -> list[int]:
    found = []
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            found.append((int(fields(f"/proc/{pid}")[19]), pid))
    return [pid for _, pid in sorted(found)]


def rooted_on(root: int) -> list[int]:
    """Returns the processes whose root is the file system that this descriptor is on, the oldest first."""
    number = os.fstat(root).st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if any(mount.point == "/" and mount.device == device for mount in mountinfo.read(pid, "overlay")):
                found.append(pid)
    return oldest_first(found)


def is_shim(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return kernel.read(f"/proc/{pid}/cmdline").startswith((b"sdocker\0", os.fsencode(PROGRAM) + b"\0"))
    return False


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _kilobytes(pid: int, file: str, keys: bytes) -> int | None:
    with contextlib.suppress(OSError):
        return sum(map(int, re.findall(rb"(?m)^(?:%s):\s+(\d+)" % keys, kernel.read(f"/proc/{pid}/{file}"))))
    return None


def memory(pids: Iterable[int], is_exact: bool) -> int:
    """Returns the bytes that they hold, without the page cache, which the kernel would drop rather than kill.

    The quick way counts a shared page once for each process. The exact way is slow, and counts it once.
    """
    total = 0
    for pid in pids:
        exact = _kilobytes(pid, "smaps_rollup", b"Pss_Anon|Pss_Shmem") if is_exact else None
        total += (_kilobytes(pid, "status", b"RssAnon|RssShmem") or 0) if exact is None else exact
    return total * 1024


def usage(monitors: set[int]) -> tuple[float, int, int]:
    """Returns the seconds of CPU time, the bytes of memory and the threads of what these monitors have started."""
    ticks = pages = threads = 0
    for pid in monitors | descendants(monitors):
        with contextlib.suppress(OSError, IndexError):
            own = fields(f"/proc/{pid}")
            # A monitor has the times of the processes that have ended.
            ticks += sum(map(int, own[11:15]))
            if pid not in monitors:
                pages += int(own[21])
                threads += int(own[17])
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"), threads
