"""Images in files. All reading and converting happens here, as the user and on the job's account."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ...common.errors import SdockerError
from ...wire.run import FILE_IMAGE
from ..callbacks import Upload

if TYPE_CHECKING:
    from .packed import Packed

PREFIXES = ("docker-archive:", "oci-archive:")
ENDINGS = (".sqsh", ".squashfs", ".sqfs", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst", ".sif")


class ImageSource(NamedTuple):
    # The request's name for it, which for a file changes when the file does.
    name: str
    upload: Upload | None = None
    is_squashfs: bool = False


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


def _name(path: str, status: os.stat_result) -> str:
    import hashlib

    version = repr((path, status.st_ino, status.st_size, status.st_mtime_ns)).encode()
    return f"{FILE_IMAGE}{hashlib.sha256(version).hexdigest()[:32]}:{path}"


def _unreadable(text: str, error: OSError) -> SdockerError:
    hint = f"an image in a file must be readable on {os.uname().nodename}; flags go before the image"
    return SdockerError(f"can't read the image {text}: {error.strerror}", hint)


def handle(name: str) -> tuple[str, int]:
    """The name that a file has now, and a handle on it."""
    path = name.split(":", 2)[2]
    try:
        fd = os.open(path, os.O_PATH)
    except OSError as error:
        raise _unreadable(path, error) from None
    return _name(path, os.fstat(fd)), fd


def _is_squashfs(text: str, superblock: bytes, size: int) -> bool:
    if not superblock.startswith(b"hsqs"):
        return False
    # Mounted, a file that is cut short would work until a program reached the missing part.
    if len(superblock) < 48 or int.from_bytes(superblock[40:48], "little") > size:
        raise SdockerError(f"the image {text} is cut short, at {size} bytes", "copy or make it again")
    return True


def resolve(text: str) -> ImageSource:
    prefix = next((prefix for prefix in PREFIXES if text.startswith(prefix)), "")
    if not (prefix or text.startswith((".", "/")) or (text.endswith(ENDINGS) and ":" not in text)):
        return ImageSource(text)
    path = os.path.realpath(text.removeprefix(prefix))
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(0, "it is not a regular file")
        with open(path, "rb") as file:
            status, superblock = os.fstat(file.fileno()), file.read(48)
    except OSError as error:
        raise _unreadable(text, error) from None
    return ImageSource(_name(path, status), lambda: _upload(path), _is_squashfs(text, superblock, status.st_size))
