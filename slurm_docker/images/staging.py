"""The directory in which a writer prepares files, and how a finished file gets from there into the store."""

import contextlib
import errno
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from ..common.errors import SdockerError
from ..common.files import refresh
from . import pins
from .index import Store, is_whole, listed

# A writer whose process we can't see is taken for dead after this much silence. It allows for clocks that differ.
SILENT_SECONDS = 300
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _process_table() -> str:
    """Names the place in which this process's pid has its meaning. A job may have a pid namespace of its own."""
    return f"{os.uname().nodename}@{os.stat('/proc/self/ns/pid').st_ino}"


def writer_name() -> str:
    """Returns a new name for something that this process writes, by which `is_abandoned` can judge it."""
    return f"{_process_table()}.{os.getpid()}.{os.urandom(4).hex()}"


def _has_ended(pid: int) -> bool:
    # /proc may hide other users' processes.
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


def is_abandoned(path: str, writer: str) -> bool:
    """Whether the writer of this name has died. One that lives renews the path's time every second."""
    table, _, pid = writer.rpartition(".")[0].rpartition(".")
    if table == _process_table() and _has_ended(int(pid)):
        return True
    try:
        return os.stat(path).st_mtime < time.time() - SILENT_SECONDS
    except FileNotFoundError:
        return True


def other_writers(store: Store) -> list[str]:
    """Returns the directories of the writers at work, and removes those that killed ones have left."""
    found = []
    for path in (f"{store.path}/partial/{name}" for name in listed(f"{store.path}/partial")):
        if is_abandoned(path, os.path.basename(path)):
            shutil.rmtree(path, ignore_errors=True)
        else:
            found.append(path)
    return found


@contextlib.contextmanager
def repeating(act: Callable[[], object]) -> Iterator[None]:
    """Calls `act` once a second, as a sign of life."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(1):
            with contextlib.suppress(OSError):
                act()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def at_the_end(clean_up: Callable[[], None]) -> Iterator[None]:
    """Calls `clean_up` when the block ends, or when a signal is about to end the process."""

    def end(number: int, _: FrameType | None) -> None:
        clean_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    fatal = [number for number in ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, end)
    try:
        yield
    finally:
        clean_up()
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def cannot_write(store: Store, error: OSError) -> SdockerError:
    hint = "name another directory with SDOCKER_STORE"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        hint = f"free some with `sdocker image prune`, or {hint}"
    return SdockerError(f"can't write to the image store {store.path}: {error.strerror}", hint)


def _prepare(partial: str, path: str) -> None:
    # A full quota may show only now.
    with open(partial, "rb") as file:
        os.fsync(file.fileno())
    os.makedirs(os.path.dirname(path), exist_ok=True)


def move_if_new(source: str, path: str) -> bool:
    """Renames a file unless `path` exists, and returns whether it did."""
    try:
        os.link(source, path)
    except FileExistsError:
        return False
    except OSError as error:
        # Some file systems have no hard links, or none between directories.
        if error.errno not in (errno.EPERM, errno.EXDEV, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        refresh(os.path.dirname(path))
        if os.path.exists(path):
            return False
        os.rename(source, path)
    else:
        os.unlink(source)
    return True


def publish(partial: str, path: str) -> None:
    """Moves a small record into place, over any earlier one."""
    _prepare(partial, path)
    os.rename(partial, path)


def publish_layer(partial: str, path: str) -> None:
    """Moves a layer's file into place, unless a whole one is there.

    NFS frees a file that loses its last name, even while a job on another node is reading it.
    """
    _prepare(partial, path)
    if move_if_new(partial, path):
        return
    refresh(os.path.dirname(path))
    if is_whole(path):
        os.unlink(partial)
    else:
        os.rename(partial, path)


@contextlib.contextmanager
def directory(store: Store) -> Iterator[str]:
    """Gives a writer a directory of its own. While it exists, nothing is removed from the store."""
    try:
        other_writers(store)
        path = f"{pins.make_directory(store, 'partial')}/{writer_name()}"
        os.mkdir(path)
        with at_the_end(lambda: shutil.rmtree(path, ignore_errors=True)), repeating(lambda: os.utime(path)):
            yield path
    except OSError as error:
        if error.filename and not str(error.filename).startswith(store.path[: len(str(error.filename))]):
            raise
        raise cannot_write(store, error) from None
