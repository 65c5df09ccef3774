"""A layer that gives their owner the directories of mode 555 and the files of mode 0 that RHEL's images have.

Their builder was root, whom no mode stops. A capability would do the same, but also for the user's files on the node.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable

from ..images.survey import needed_bits, opened

MAX_COPIED = 256 * 2**20


def _closed_modes(paths: Iterable[str]) -> dict[str, int]:
    modes = {}
    room = MAX_COPIED
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            status = os.lstat(f"/{path}")
            is_directory = stat.S_ISDIR(status.st_mode)
            is_copied = stat.S_ISREG(status.st_mode) and status.st_size <= room
            is_closed = (is_directory or is_copied) and needed_bits(is_directory) & ~status.st_mode
            if path and is_closed and os.path.realpath(f"/{path}") == f"/{path}":
                modes[path] = stat.S_IMODE(status.st_mode)
                room -= status.st_size if is_copied else 0
    return modes


def fill(paths: Iterable[str]) -> dict[str, int]:
    """For a child whose root is the image, and whose current directory is the layer. Returns the former modes."""
    modes = _closed_modes(paths)
    needed = set()
    for path in modes:
        while path and path not in needed:
            needed.add(path)
            path = os.path.dirname(path)
    for path in sorted(needed):
        if os.path.isdir(f"/{path}"):
            os.makedirs(path, exist_ok=True)
        else:
            shutil.copyfile(f"/{path}", path)
    for path in needed:
        shutil.copystat(f"/{path}", path)
        if path in modes:
            os.chmod(path, opened(modes[path], os.path.isdir(path)))
    return modes
