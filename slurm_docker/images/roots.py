"""Reads the settings of a root file system that is not mounted: a squashfs in a file, or a directory."""

import contextlib
import functools
import os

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


def settings(path: str) -> Image:
    if os.path.isdir(path):
        names = os.listdir(path + singularity.ENV) if os.path.isdir(path + singularity.ENV) else []
        return singularity.or_enroots(functools.partial(_text_in, path), names)
    with squashfs.readable(path) as file:
        names = squashfs.names_in(file, singularity.ENV[1:])
        return singularity.or_enroots(lambda name: squashfs.text_of(file, name[1:]), names)
