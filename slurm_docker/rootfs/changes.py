"""Lists what a container has changed, from its overlay's upper directory. No file is opened, and no link followed."""

import contextlib
import os
import stat
from collections.abc import Iterator

from ..wire.operations import CHANGED, DELETED, REPLACED


def _kind(entry: "os.DirEntry[bytes]") -> bytes:
    status = entry.stat(follow_symlinks=False)
    if stat.S_ISCHR(status.st_mode) and not status.st_rdev:
        return DELETED
    is_opaque = stat.S_ISDIR(status.st_mode) and "user.overlay.opaque" in os.listxattr(entry.path)
    return REPLACED if is_opaque else CHANGED


def of_directory(upper: str, skips_hidden: bool = False) -> Iterator[tuple[bytes, bytes]]:
    """Yields each change's kind and path, and a directory before what is in it.

    With `skips_hidden`, the top's entries that start with a dot are left out.
    """
    top = os.fsencode(upper)
    waiting = [top]
    while waiting:
        # A container that is not paused may remove things meanwhile.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if skips_hidden and entry.path.startswith(top + b"/."):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    yield _kind(entry), entry.path[len(top) + 1 :]
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
