"""Images in files. All reading and converting happens here, as the user and on the job's account."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...common.errors import SdockerError
from ...wire.run import FILE_IMAGE
from ..callbacks import Upload

if TYPE_CHECKING:
    from .packed import Packed

PREFIXES = ("docker-archive:", "oci-archive:")
ENDINGS = (".sqsh", ".squashfs", ".sqfs", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst", ".sif")


def opened(path: str) -> "contextlib.AbstractContextManager[list[Packed]]":
    """With no path, stdin."""

    from . import archives, squashfs

    is_squashfs = os.path.isfile(path) and squashfs.is_one(path)
    return contextlib.nullcontext([squashfs.read(path)]) if is_squashfs else archives.opened(path)


def _upload(path: str) -> Iterator[bytes]:
    with opened(path) as images:
        if len(images) > 1:
            raise SdockerError(f"{path} holds {len(images)} images", "`sdocker load` it, and run one by its name")
        yield from images[0].upload()


def resolve(text: str) -> tuple[str, Upload | None]:
    """The request's name for an image, which for a file changes when the file does."""
    prefix = next((prefix for prefix in PREFIXES if text.startswith(prefix)), "")
    if not (prefix or text.startswith((".", "/")) or (text.endswith(ENDINGS) and ":" not in text)):
        return text, None
    import hashlib

    path = os.path.realpath(text.removeprefix(prefix))
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(0, "it is not a regular file")
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
    except OSError as error:
        hint = f"an image in a file must be readable on {os.uname().nodename}; flags go before the image"
        raise SdockerError(f"can't read the image {text}: {error.strerror}", hint) from None
    version = repr((path, status.st_ino, status.st_size, status.st_mtime_ns)).encode()
    return f"{FILE_IMAGE}{hashlib.sha256(version).hexdigest()[:32]}:{path}", lambda: _upload(path)
