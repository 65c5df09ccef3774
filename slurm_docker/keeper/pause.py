"""Holds a container's processes still. A user has no freezer, so they get SIGSTOP."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator

from . import processes

# A process in vfork, or on a hung file system, stops only when that is over.
PATIENCE_SECONDS = 2


def _has_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        threads = os.listdir(f"/proc/{pid}/task")
        return all(processes.fields(f"/proc/{pid}/task/{thread}")[0] in b"TtZ" for thread in threads)
    return True


def stop(find: Callable[[], Iterable[int]]) -> list[int]:
    """Stops the processes that `find` gives, until it gives no new ones. Returns those that were running."""
    stopped: list[int] = []
    deadline = time.monotonic() + PATIENCE_SECONDS
    while new := [pid for pid in find() if pid not in stopped and not _has_stopped(pid)]:
        stopped += new
        processes.send(new, signal.SIGSTOP)
        while not all(map(_has_stopped, new)) and time.monotonic() < deadline:
            time.sleep(0.005)
    return stopped


def resume(stopped: list[int]) -> None:
    """Parents have stopped first and go on last, so that no shell sees a job as suspended."""
    processes.send(reversed(stopped), signal.SIGCONT)


@contextlib.contextmanager
def paused(root: int) -> Iterator[None]:
    """`root` is a handle on the container's files."""
    stopped = stop(lambda: processes.rooted_on(root))
    try:
        yield
    finally:
        resume(stopped)
