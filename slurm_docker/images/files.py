"""Images in files. All reading and converting happens here, as the user and on the job's account."""

import os
import stat
from typing import TYPE_CHECKING, Any, NamedTuple

from ..common.errors import SdockerError
from ..common.files import refresh
from ..plan.model import IN_PLACE
from ..wire.run import FILE_IMAGE
from ..wire.store import LAYER

if TYPE_CHECKING:
    from .index import Stored
    from .writers import Writer

PREFIXES = ("docker-archive:", "oci-archive:")
ENDINGS = (".sqsh", ".squashfs", ".sqfs", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")
# Clients of Apptainer put an image's tag into these names.
SIF_ENDINGS = (".sif", ".simg", ".img")
REGISTRY_PREFIX = "docker://"
ROOT_SIGNS = (".singularity.d", "bin", "usr", "etc")


class ImageSource(NamedTuple):
    # The request's name for it, which for a file changes when the file does.
    name: str
    # Whether it is mounted where it lies: a squashfs, a SIF file or a directory.
    is_squashfs: bool = False


def is_file(text: str) -> bool:
    if text.startswith((".", "/", *PREFIXES)) or (text.endswith((*ENDINGS, ".sif")) and ":" not in text):
        return True
    return text.endswith(SIF_ENDINGS) and os.path.isfile(text)


def path_of(text: str) -> str:
    return os.path.realpath(text.removeprefix(next((prefix for prefix in PREFIXES if text.startswith(prefix)), "")))


def add_to(writer: "Writer", text: str) -> "Stored":
    import json

    from . import archives, configs, roots, squashfs

    path = path_of(text)
    if not resolve(text).is_squashfs:
        with archives.only_image(path) as image:
            return writer.add_packed(image)
    if not os.path.isdir(path):
        return writer.add_squashfs(path, roots.settings(path))
    # Nothing tells whether a directory has changed, so its layer is known by a random digest.
    config = configs.new_config(roots.settings(path), [f"sha256:{os.urandom(32).hex()}"], os.path.getmtime(path))
    return writer.add_layer(None, json.dumps(config).encode(), squashfs.source(path))


def describe(text: str) -> tuple[str, dict[str, Any], int]:
    """Returns the ID, the config and the size of the image in a file."""
    import hashlib

    from . import archives, configs, roots

    source = resolve(text)
    path = path_of(text)
    if source.is_squashfs:
        known_by = os.fsencode(source.name)
        config = configs.new_config(roots.settings(path), (), os.path.getmtime(path))
    else:
        with archives.only_image(path) as image:
            known_by = image.config
        config = configs.checked_config(known_by)
    return f"sha256:{hashlib.sha256(known_by).hexdigest()}", config, os.path.getsize(path)


def _name(path: str, status: os.stat_result, in_place: bool = False) -> str:
    import hashlib

    if stat.S_ISDIR(status.st_mode):
        return f"{IN_PLACE if in_place else FILE_IMAGE}{status.st_dev}-{status.st_ino}:{path}"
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
    return name if name.startswith(LAYER) else _name(path, os.fstat(fd), name.startswith(IN_PLACE)), fd


def _of_directory(text: str, path: str, in_place: bool) -> ImageSource:
    if not any(os.path.lexists(f"{path}/{name}") for name in ROOT_SIGNS):
        hint = "a root file system has bin, usr or etc; pack an OCI layout with tar; flags go before the image"
        raise SdockerError(f"the directory {text} is no image", hint)
    return ImageSource(_name(path, os.stat(path), in_place), True)


def resolve(text: str, in_place: bool = False) -> ImageSource:
    """With `in_place` it must be a directory, and a container then writes into that."""
    if in_place and not (is_file(text) and os.path.isdir(path_of(text))):
        hint = "make one: apptainer build --sandbox DIRECTORY IMAGE; or to discard the changes, use --writable-tmpfs"
        raise SdockerError(f"{text} can't be changed in place, as it is no directory", hint)
    if not is_file(text):
        return ImageSource(text.removeprefix(REGISTRY_PREFIX))
    from . import sif

    path = path_of(text)
    # Another node may have saved over the file, and the old one may live on for its jobs.
    refresh(os.path.dirname(path))
    try:
        if os.path.isdir(path):
            return _of_directory(text, path, in_place)
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(0, "it is not a regular file")
        with open(path, "rb") as file:
            return ImageSource(_name(path, os.fstat(file.fileno())), sif.locate(file, text) is not None)
    except OSError as error:
        raise _unreadable(text, error) from None
