"""Frees what no name and no job needs of a store."""

import contextlib
import os
import shutil
import time
from collections.abc import Set
from typing import NamedTuple

from ..common.files import size_of
from . import pins, replacement, staging
from .index import Store, listed

# Users can't pin an image in a store of the site's, so there one without a name is kept for their jobs this long.
SITE_GRACE_SECONDS = 14 * 24 * 3600
TRASH = ".removed"


class Usage(NamedTuple):
    images: int
    in_use: int
    size: int
    reclaimable: int


def _files_in(directory: str) -> list[str]:
    # NFS renames a removed file to .nfsXXXX while the node that removed it has it open, and removes that itself.
    return [f"{directory}/{name}" for name in listed(directory) if not name.startswith(".")]


def _files(store: Store) -> list[str]:
    return [*_files_in(f"{store.path}/images"), *_files_in(f"{store.path}/layers")]


def _of_kept_containers(store: Store) -> set[str]:
    top = f"{store.path}/kept"
    return {f"sha256:{digits}" for name in listed(top) for digits in listed(f"{top}/{name}/images")}


def _needed(store: Store, spared: Set[str]) -> set[str]:
    in_use = {*pins.pinned(store)} | spared
    wanted = {name.id for name in store.all_names()} | in_use | _of_kept_containers(store)
    needed = {*map(store.entry_path, wanted)}
    for image_id in wanted:
        # One that another cleaner has set aside may be put back.
        entry = store.entry(image_id) or store.set_aside(image_id, TRASH)
        if entry:
            needed.update(store.layer_path(file.key) for file in entry.files)
        if entry and image_id in in_use:
            needed.update(map(store.layer_path, entry.former_files))
    return needed


def unname(store: Store, name: str) -> None:
    known = store.name(name)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(store.name_path(name))
        if known:
            os.utime(store.entry_path(known.id))


def _put_back(paths: list[str]) -> None:
    for path in paths:
        # If a writer has made the file again, jobs may be reading both. Both then stay for as long as it is needed.
        with contextlib.suppress(FileNotFoundError):
            staging.move_if_new(path + TRASH, path)


def _spared(store: Store, only: str, grace: int) -> set[str]:
    present = {f"sha256:{os.path.basename(path).removesuffix(TRASH)}" for path in _files_in(f"{store.path}/images")}
    if only and not grace:
        return present - {only}
    return {each for each in present if grace and _is_newer(store.entry_path(each), time.time() - grace)}


def _is_newer(path: str, moment: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_mtime > moment
    # Another cleaner has set it aside, and decides.
    return True


def collect(store: Store, only: str = "", grace: int = 0) -> int | None:
    """Returns the bytes freed, or None if a writer is at work, which may count on any file. `only` is an image's ID.

    Files are set aside first. So a writer or a job that comes meanwhile either misses them, or is seen by us.
    """
    replacement.remove_leftovers(store)
    _put_back([path.removesuffix(TRASH) for path in _files(store) if path.endswith(TRASH)])
    if staging.other_writers(store):
        return None
    pins.remove_ended(store)
    spared = _spared(store, only, grace)
    unneeded = [*{path for path in _files(store) if not path.endswith(TRASH)} - _needed(store, spared)]
    for path in unneeded:
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, path + TRASH)
    if staging.other_writers(store):
        _put_back(unneeded)
        return None
    needed = _needed(store, spared)
    _put_back([path for path in unneeded if path in needed])
    unneeded = [path for path in unneeded if path not in needed]
    freed = sum(size_of(path + TRASH) for path in unneeded)
    for path in unneeded:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + TRASH)
    return freed


def remove_old_claims(store: Store) -> None:
    if not staging.other_writers(store):
        shutil.rmtree(f"{store.path}/claims", ignore_errors=True)


def usage(store: Store) -> Usage:
    with contextlib.suppress(OSError):
        pins.remove_ended(store)
    sizes, needed = {path: size_of(path) for path in _files(store)}, _needed(store, set())
    unneeded = sum(size for path, size in sizes.items() if path not in needed)
    return Usage(len(_files_in(f"{store.path}/images")), len(pins.pinned(store)), sum(sizes.values()), unneeded)
