"""Lists what a container has changed, from its overlay's upper directory. No file is opened, and no link followed."""

import os
import stat
from collections.abc import Iterator

from ..common.errors import SdockerError
from ..wire.operations import CHANGED, DELETED, REPLACED

# A directory that has one of these hides the image's, or was renamed. Which prefix holds depends on who mounted it.
MARKS = {f"{prefix}.overlay.{mark}" for prefix in ("trusted", "user") for mark in ("opaque", "redirect")}
# Each level holds a descriptor of root's.
MAX_DEPTH = 100
DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _below(directory: int, path: bytes) -> Iterator[bytes]:
    if path.count(b"/") > MAX_DEPTH:
        raise SdockerError(f"the container has directories that are more than {MAX_DEPTH} deep", "remove them first")
    for name in map(os.fsencode, os.listdir(directory)):
        try:
            status = os.stat(name, dir_fd=directory, follow_symlinks=False)
            child = os.open(name, DIRECTORY, dir_fd=directory) if stat.S_ISDIR(status.st_mode) else None
        except (FileNotFoundError, NotADirectoryError):
            continue  # The container still runs.
        if child is None:
            yield (DELETED if stat.S_ISCHR(status.st_mode) and not status.st_rdev else CHANGED) + path + name + b"\0"
            continue
        try:
            is_replaced = bool(MARKS & {*os.listxattr(child)})
            yield (REPLACED if is_replaced else CHANGED) + path + name + b"\0"
            yield from () if is_replaced else _below(child, path + name + b"/")
        finally:
            os.close(child)


def of_directory(directory: str) -> Iterator[bytes]:
    upper = os.open(f"{directory}/upper", DIRECTORY)
    try:
        yield from _below(upper, b"")
    finally:
        os.close(upper)
