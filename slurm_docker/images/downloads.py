"""Keeps the layers that a pull has downloaded until it succeeds, so that another try needs only the rest."""

import contextlib
import hashlib
import os
import shutil
import time

from ..common.files import size_below
from ..common.units import architecture
from . import staging
from .index import Store, listed

KEPT_SECONDS = 7 * 24 * 3600


def directory(store: Store, image: str) -> str:
    """Returns the directory of this image's pull, and removes those that nobody has come back for."""
    top = f"{store.path}/downloads"
    path = f"{top}/{hashlib.sha256(os.fsencode(image)).hexdigest()[:32]}.{architecture()}"
    for name in listed(top):
        with contextlib.suppress(FileNotFoundError):
            if os.stat(f"{top}/{name}").st_mtime < time.time() - KEPT_SECONDS:
                remove(f"{top}/{name}")
    keep_finished(path)
    os.makedirs(path, exist_ok=True)
    return path


def keep_finished(path: str) -> None:
    """Removes all but the whole layers from a pull's directory, and the directory too if it has none."""
    for parent, _, names in os.walk(path, topdown=False):
        for file in (f"{parent}/{name}" for name in names):
            with contextlib.suppress(OSError):
                if parent != f"{path}/blobs/sha256" or not os.path.getsize(file):
                    os.unlink(file)
        with contextlib.suppress(OSError):
            os.rmdir(parent)


def remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


def prune(store: Store) -> int:
    """Removes what failed pulls have left, unless a pull may be under way. Returns the bytes freed."""
    if staging.other_writers(store):
        return 0
    freed = size_below(f"{store.path}/downloads")
    remove(f"{store.path}/downloads")
    return freed
