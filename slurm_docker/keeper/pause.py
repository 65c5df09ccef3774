"""Holds a container's processes still while its files are read. A user has no freezer, so they get SIGSTOP."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from . import processes

# A process in vfork, or on a hung file system, stops only when that is over.
PATIENCE_SECONDS = 2


def _has_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        threads = os.listdir(f"/proc/{pid}/task")
        return all(processes.fields(f"/proc/{pid}/task/{thread}")[0] in b"TtZ" for thread in threads)
    return True


@contextlib.contextmanager
def paused(root: int) -> Iterator[None]:
    """`root` is a handle on its files. Parents stop first and go on last, so that no shell sees a job as suspended."""
    stopped: list[int] = []
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while new := [pid for pid in processes.rooted_on(root) if pid not in stopped and not _has_stopped(pid)]:
            stopped += new
            processes.send(new, signal.SIGSTOP)
            while not all(map(_has_stopped, new)) and time.monotonic() < deadline:
                time.sleep(0.005)
        yield
    finally:
        processes.send(reversed(stopped), signal.SIGCONT)
