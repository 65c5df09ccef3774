"""The cache of builds' steps, which is kept in the user's store."""

import contextlib
import os
import shutil

from .index import BUILD_CACHE, Store


def size(store: Store) -> int:
    """Returns the bytes that the cache takes."""
    total = 0
    for top, _, names in os.walk(f"{store.path}/{BUILD_CACHE}"):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(f"{top}/{name}").st_size
    return total


def prune(store: Store, everything: bool) -> None:
    """Removes the cache, if `everything` is asked for."""
    if everything:
        shutil.rmtree(f"{store.path}/{BUILD_CACHE}", ignore_errors=True)
