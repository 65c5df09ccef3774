"""Replaces a file of the user's, such as a saved .sqsh, whole or not at all, and without taking it from a job.

NFS frees a file that loses its last name, even while another node is reading it. So an image that is replaced keeps a
hidden name until the jobs that may have it open have ended. A writer that is killed can leave a hidden file too.
Both kinds are removed by the next save in their directory. A link in the user's store leads to each, so that any
other save, and the store's cleaning, find them as well.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import SdockerError, tell
from ..common.files import discard, refresh
from ..slurm import conf, controller
from ..wire import config
from . import pins, places, sif, staging
from .index import Store, Stores, listed

HIDDEN = re.compile(
    r"\..*\.sdocker-(?:partial-(?P<writer>.+)|replaced-(?P<time>\d+)-[0-9a-f]{8}-(?P<node>.*))", re.DOTALL
)
# Clocks differ, and an NFS client may go on finding the old file under the path for a minute.
MARGIN_SECONDS = 300


def _hidden(path: str, ending: str) -> str:
    directory, name = os.path.split(path)
    return f"{directory}/.{os.fsdecode(os.fsencode(name)[:100])}.sdocker-{ending}"


def _note(store: Store, hidden: str) -> None:
    # The store may be full or closed. The next save in that directory needs no note.
    with contextlib.suppress(OSError):
        os.symlink(hidden, f"{pins.make_directory(store, 'leftovers')}/{os.urandom(8).hex()}.{os.uname().nodename}")


def _is_private(path: str) -> bool:
    """Whether no other user can read the file."""
    closed = [(Path(path), 0o044), *((directory, 0o011) for directory in Path(path).parents)]
    return any(each.stat().st_uid == os.getuid() and not each.stat().st_mode & others for each, others in closed)


def _may_be_read(hidden: str, replaced: int, node: str) -> bool:
    """Whether a job may have the file open. On the node that replaced it, an open file needs no name."""
    jobs = controller.jobs_with_nodes()
    if jobs is None:
        return time.time() < replaced + pins.LONGEST_SECONDS
    if _is_private(hidden):
        jobs = [job for job in jobs if job.uid == os.getuid()]
    return any(job.start < replaced + MARGIN_SECONDS and job.nodes != node for job in jobs)


def _remove_if_unneeded(path: str) -> None:
    match = HIDDEN.fullmatch(os.path.basename(path))
    if match is None:
        return
    with contextlib.suppress(OSError):
        if match["writer"]:
            is_unneeded = staging.is_abandoned(path, match["writer"])
        else:
            is_unneeded = not _may_be_read(path, int(match["time"]), match["node"])
        if is_unneeded:
            os.unlink(path)


def remove_leftovers(store: Store) -> None:
    """Removes the hidden files that the store has notes of, as far as nothing needs them."""
    with contextlib.suppress(OSError):
        for name in listed(f"{store.path}/leftovers"):
            _follow_note(f"{store.path}/leftovers/{name}")


def _follow_note(note: str) -> None:
    with contextlib.suppress(OSError):
        hidden = os.readlink(note)
        was_there = os.path.exists(hidden)
        _remove_if_unneeded(hidden)
        # A file that we can't see may be on another node's own disk.
        is_from_here = note.endswith(f".{os.uname().nodename}")
        is_old = os.lstat(note).st_mtime < time.time() - pins.LONGEST_SECONDS
        if (was_there or is_from_here or is_old) and not os.path.exists(hidden):
            os.unlink(note)


def _is_mountable(path: str) -> bool:
    with contextlib.suppress(SdockerError), open(path, "rb") as file:
        return sif.locate(file, path, as_data=True) is not None
    return False


def _keep_old(path: str) -> str | None:
    """Gives an image at the path a second name, and returns that."""
    refresh(os.path.dirname(path))
    if os.path.islink(path) or not os.path.isfile(path) or (os.access(path, os.R_OK) and not _is_mountable(path)):
        return None
    start = _hidden(path, f"replaced-{int(time.time())}-{os.urandom(4).hex()}-")
    try:
        os.link(path, kept := start + conf.node_name())
    except OSError:
        # The file is another user's, or the file system has no hard links. Then even this node's jobs need the name.
        os.rename(path, kept := start)
    return kept


@contextlib.contextmanager
def _written(partial: str, store: Store) -> Iterator[str]:
    """Gives a path to write to. Where the file system allows it, the file gets its name only when it is whole."""
    try:
        fd = os.open(os.path.dirname(partial), os.O_TMPFILE | os.O_RDWR, 0o666)
        place = f"/proc/self/fd/{fd}"
    except OSError:
        fd = os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
        place = partial
        _note(store, partial)
    try:
        with staging.repeating(lambda: os.utime(fd)):
            yield place
            # A full quota may show only now.
            os.fsync(fd)
        if place != partial:
            # Only with a descriptor does Python call linkat, which can follow the link in /proc.
            os.link(place, partial, src_dir_fd=fd)
    finally:
        os.close(fd)


@contextlib.contextmanager
def file(path: str) -> Iterator[str]:
    """Gives a path for this process to open and write. That file then takes the place of `path`."""
    store = Stores(places.of_node(config.read())).own
    directory = os.path.realpath(os.path.dirname(path))
    target = os.path.join(directory, os.path.basename(path))
    partial = _hidden(target, f"partial-{staging.writer_name()}")
    # First, as the new file may need their space.
    with contextlib.suppress(OSError):
        for name in listed(directory):
            _remove_if_unneeded(f"{directory}/{name}")
    try:
        with staging.at_the_end(lambda: discard(partial)):
            with _written(partial, store) as place:
                yield place
            kept = _keep_old(target)
            os.rename(partial, target)
    except OSError as error:
        raise SdockerError(f"can't write {path}: {error.strerror}", "nothing was saved; choose another place") from None
    finally:
        remove_leftovers(store)
    if kept:
        _remove_if_unneeded(kept)
    if kept and os.path.exists(kept):
        _note(store, kept)
        tell(f"a job may be reading the earlier {path}, so it stays as {kept}; `sdocker image prune` frees it later")
