"""Images in files. All reading and converting happens here, as the user and on the job's account."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from ..common.errors import SdockerError
from ..common.files import refresh
from ..wire.run import FILE_IMAGE
from ..wire.store import LAYER

if TYPE_CHECKING:
    from .index import Stored
    from .writing import Writer

PREFIXES = ("docker-archive:", "oci-archive:")
ENDINGS = (".sqsh", ".squashfs", ".sqfs", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst", ".sif")


class ImageSource(NamedTuple):
    # The request's name for it, which for a file changes when the file does.
    name: str
    is_squashfs: bool = False


def is_file(text: str) -> bool:
    return text.startswith((".", "/", *PREFIXES)) or (text.endswith(ENDINGS) and ":" not in text)


def path_of(text: str) -> str:
    return os.path.realpath(text.removeprefix(next((prefix for prefix in PREFIXES if text.startswith(prefix)), "")))


def add_to(writer: "Writer", text: str) -> "Stored":
    from . import archives, enroot_files

    if resolve(text).is_squashfs:
        return writer.add_squashfs(path_of(text), enroot_files.settings(path_of(text)))
    with archives.only_image(path_of(text)) as image:
        return writer.add_packed(image)


def describe(text: str) -> tuple[str, dict[str, Any], int]:
    """Returns the ID, the config and the size of the image in a file."""
    import hashlib

    from . import archives, configs, enroot_files

    source = resolve(text)
    path = path_of(text)
    if source.is_squashfs:
        known_by = os.fsencode(source.name)
        config = configs.new_config(enroot_files.settings(path), (), os.path.getmtime(path))
    else:
        with archives.only_image(path) as image:
            known_by = image.config
        config = configs.checked_config(known_by)
    return f"sha256:{hashlib.sha256(known_by).hexdigest()}", config, os.path.getsize(path)


def _name(path: str, status: os.stat_result) -> str:
    import hashlib

    version = repr((path, status.st_ino, status.st_size, status.st_mtime_ns)).encode()
    return f"{FILE_IMAGE}{hashlib.sha256(version).hexdigest()[:32]}:{path}"


def _unreadable(text: str, error: OSError) -> SdockerError:
    hint = f"an image in a file must be readable on {os.uname().nodename}; flags go before the image"
    return SdockerError(f"can't read the image {text}: {error.strerror}", hint)


def handle(name: str) -> tuple[str, int]:
    """Opens a part of an image. Returns the name that the part has now, and its descriptor."""
    path = name.removeprefix(LAYER) if name.startswith(LAYER) else name.split(":", 2)[2]
    try:
        fd = os.open(path, os.O_PATH)
    except OSError as error:
        raise _unreadable(path, error) from None
    return name if name.startswith(LAYER) else _name(path, os.fstat(fd)), fd


def _is_squashfs(text: str, superblock: bytes, size: int) -> bool:
    if not superblock.startswith(b"hsqs"):
        return False
    # Mounted, a file that is cut short would work until a program reached the missing part.
    if len(superblock) < 48 or int.from_bytes(superblock[40:48], "little") > size:
        raise SdockerError(f"the image {text} is cut short, at {size} bytes", "copy or make it again")
    return True


def resolve(text: str) -> ImageSource:
    if not is_file(text):
        return ImageSource(text)
    path = path_of(text)
    # Another node may have saved over the file, and the old one may live on for its jobs.
    refresh(os.path.dirname(path))
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(0, "it is not a regular file")
        with open(path, "rb") as file:
            status, superblock = os.fstat(file.fileno()), file.read(48)
    except OSError as error:
        raise _unreadable(text, error) from None
    return ImageSource(_name(path, status), _is_squashfs(text, superblock, status.st_size))
