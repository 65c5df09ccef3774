"""Holds a container's processes still while its files are read. A user has no freezer, so they get SIGSTOP."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator

from ...common import kernel, mountinfo

# A process in vfork, or on a hung file system, stops only when that is over.
PATIENCE_SECONDS = 2


def _fields(path: str) -> list[bytes]:
    """Those of a process's `stat` that follow its name, so the first is its state."""
    return kernel.read(f"{path}/stat").rpartition(b")")[2].split()


def _running_on(device: str) -> list[int]:
    """The processes whose root is this file system and that are not stopped, the oldest first."""
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):
            if any(mount.point == "/" and mount.device == device for mount in mountinfo.read(pid, "overlay")):
                fields = _fields(f"/proc/{pid}")
                if fields[0] not in b"Tt":
                    found.append((int(fields[19]), pid))
    return [pid for _, pid in sorted(found)]


def _has_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return all(_fields(f"/proc/{pid}/task/{thread}")[0] in b"TtZ" for thread in os.listdir(f"/proc/{pid}/task"))
    return True


def _stop_all(device: str, stopped: list[int]) -> None:
    """Parents stop first and go on last, so that no shell sees its job as suspended."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while new := [pid for pid in _running_on(device) if pid not in stopped]:
        stopped += new
        for pid in new:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGSTOP)
        while not all(map(_has_stopped, new)) and time.monotonic() < deadline:
            time.sleep(0.005)


@contextlib.contextmanager
def paused(root: int, become_root: Callable[[], None]) -> Iterator[None]:
    """`root` is a handle on the container's files. A child does the work, so they go on even if we are killed."""
    device = os.fstat(root).st_dev
    is_paused, tell_paused = os.pipe()
    is_done, tell_done = os.pipe()
    child = os.fork()
    if child == 0:
        stopped: list[int] = []
        try:
            os.setsid()
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            os.close(tell_done)
            become_root()
            _stop_all(f"{os.major(device)}:{os.minor(device)}", stopped)
            os.close(tell_paused)
            os.read(is_done, 1)
        finally:
            for pid in reversed(stopped):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGCONT)
            os._exit(0)
    os.close(tell_paused)
    os.close(is_done)
    try:
        os.read(is_paused, 1)
        yield
    finally:
        os.close(is_paused)
        os.close(tell_done)
        os.waitpid(child, 0)
