"""Squashfs files that a container has as mounts. Each is served as an image is, once for all of the job's tasks."""

import os
from collections.abc import Callable, Sequence

from ..common.errors import SdockerError
from ..common.forks import doing
from ..images import sif
from ..images.survey import Survey
from ..rootfs import lower
from ..rootfs.lower import Lower, Stack
from ..wire.driver import Attachment
from ..wire.values import Image
from .storage import Files, Storage


def _lower(storage: Storage, path: str) -> Lower:
    with doing(f"read {path}", "it must be a squashfs or SIF file that all of the job's steps can read"):
        if not os.path.isfile(path):
            raise OSError(0, "it is not a regular file")
        with open(path, "rb") as file:
            extent = sif.locate(file, path, as_data=True)
            status = os.fstat(file.fileno())
            if extent is None:
                raise SdockerError(f"{path} is no squashfs or SIF file", "make one: mksquashfs DIRECTORY data.sqsh")
            part = f"data:{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"
            return storage.lower(Image(path, "", parts=(part,)), [file.fileno()], None, Survey(offset=extent.offset))


def provide(
    storage: Storage, files: Files, attachments: Sequence[Attachment], waiting: Callable[[], None]
) -> dict[str, Stack]:
    """With the files' lock held, by one who uses them. Returns each data image by its target."""
    stacks = {}
    for mount in (each.mount for each in attachments if each.mount.image_path):
        below = _lower(storage, mount.source)
        files.data |= {below}
        lower.provide(below, lambda _: waiting())
        stacks[mount.target] = below.stack()
    return stacks
