"""Finds what a container has changed since its last save, by comparing two listings of its upper directory."""

import contextlib
import marshal
import os
import stat
from collections.abc import Iterable, Mapping

from ..common import kernel
from ..wire.operations import CHANGED, DELETED, REPLACED
from . import changes

# For each path its kind of change, whether it is a directory, its size, and what differs whenever it is changed.
State = tuple[bytes, bool, int, tuple[int, ...]]
Listing = dict[bytes, State]
NOTHING: State = (DELETED, False, 0, ())


def mapped_for_writing(pids: Iterable[int]) -> set[bytes]:
    """Returns the last parts of the paths of files that these processes can change while the files' times stay."""
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            rows = (line.split(None, 5) for line in kernel.read(f"/proc/{pid}/maps").splitlines())
            found |= {os.path.basename(row[5]) for row in rows if len(row) == 6 and row[1][1::2] == b"ws"}
    return found


def listing(upper: str) -> Listing:
    """Leaves out sockets, which no image can hold."""
    found: Listing = {}
    for kind, path in changes.of_directory(upper):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(os.fsencode(upper) + b"/" + path)
            # All of an overlay's whiteouts are links to one file, whose time changes with each new one.
            version = (0,) if kind == DELETED else (status.st_ino, status.st_ctime_ns)
            if not stat.S_ISSOCK(status.st_mode):
                found[path] = kind, stat.S_ISDIR(status.st_mode), status.st_size, version
    return found


def doubting(known: Listing, paths: Iterable[bytes]) -> Listing:
    """Returns a listing by which these paths count as changed next time."""
    return known | {path: (*known[path][:3], ()) for path in paths if path in known}


def _parents(path: bytes) -> Iterable[bytes]:
    while path := os.path.dirname(path):
        yield path


def difference(before: Mapping[bytes, State], now: Mapping[bytes, State]) -> dict[bytes, bytes]:
    """Returns the kind of change at each path of a layer that makes `now` of `before`, with parents first."""
    emptied = {path for path in now if now[path][0] == REPLACED and before.get(path, NOTHING)[0] != REPLACED}
    found = {}
    for path, state in now.items():
        if path in emptied:
            found[path] = REPLACED
        elif before.get(path) != state or not emptied.isdisjoint(_parents(path)):
            found[path] = DELETED if state[0] == DELETED else CHANGED
    for path in before.keys() - now.keys():
        parent = os.path.dirname(path)
        if not parent or (parent in now and now[parent][1]):
            found[path] = DELETED
    # A layer that lacks a directory's entry would make that directory root's.
    for parent in {parent for path in found for parent in _parents(path)}:
        found.setdefault(parent, CHANGED)
    return dict(sorted(found.items()))


def growth(before: Mapping[bytes, State], now: Mapping[bytes, State]) -> int:
    """Returns the bytes that files have gained. So a large file that keeps changing a little counts only once."""
    return sum(max(0, state[2] - before.get(path, NOTHING)[2]) for path, state in now.items())


def read(path: str) -> Listing:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        known: Listing = marshal.load(file)
        return known
    return {}


def write(path: str, known: Listing) -> None:
    with open(path, "wb") as file:
        marshal.dump(known, file)
