"""Reads the settings of a root file system that is not mounted: a squashfs in a file, or a directory."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

from ..plan import singularity
from ..wire.values import Image
from . import squashfs

MAX_FILE, MAX_LINKS = 2**20, 8


def _text_in(directory: str, path: str) -> str:
    for _ in range(MAX_LINKS):
        if os.path.islink(directory + path):
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(directory + path)))
    if os.path.isfile(directory + path):
        with contextlib.suppress(OSError), open(directory + path, "rb") as file:
            return os.fsdecode(file.read(MAX_FILE).replace(b"\0", b""))
    return ""


def _text_in_file(file: str, path: str) -> str:
    text = squashfs.text_of(file, path[1:])
    # The programs don't follow every link, and of a shell it only matters that it is there.
    directory, name = os.path.split(path[1:])
    return name if not text and path in singularity.SHELLS and name in squashfs.names_in(file, directory) else text


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[Callable[[str], str], list[str]]]:
    """Yields a function that gives a file's text, and the names of the environment scripts."""
    if os.path.isdir(path):
        names = os.listdir(path + singularity.ENV) if os.path.isdir(path + singularity.ENV) else []
        yield functools.partial(_text_in, path), names
        return
    with squashfs.readable(path) as file:
        names = squashfs.names_in(file, singularity.ENV[1:])
        yield functools.partial(_text_in_file, file), names


def settings(path: str) -> Image:
    with opened(path) as (read, names):
        return singularity.or_enroots(read, names)
