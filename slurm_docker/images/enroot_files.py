"""enroot's .sqsh files: a root file system, with the image's settings in /etc/environment and /etc/rc."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..common import streams
from ..common.errors import SdockerError
from ..plan import enroot
from ..wire.run import Description
from ..wire.values import Image
from . import configs, replacement, sif, squashfs
from .merger import Member
from .packed import Packed, measured
from .roots import settings as settings
from .squashfs import text_of as text_of


def _without_attributes(members: Iterable[Member]) -> Iterator[Member]:
    """Drops all extended attributes, since Docker fails to load one that its file system can't hold."""
    for info, content in members:
        info.pax_headers = {}
        yield info, content


def read(path: str) -> Packed:
    """Returns the file as an image of one layer, for direct mode's Docker."""
    if os.path.isdir(path) or sif.offset_in(path):
        raise SdockerError(f"direct mode can't run a SIF file or a directory, such as {path}", "unset SDOCKER_MODE")
    layer, digest = measured(lambda: streams.archive(_without_attributes(squashfs.members(path))))
    config = configs.new_config(settings(path), [digest], os.path.getmtime(path))
    return Packed(json.dumps(config).encode(), [layer])


def _for_saving(
    archive: Iterable[bytes], image: Image, original: Callable[[], Mapping[str, str]] = dict
) -> Iterator[Member]:
    files = enroot.settings_files(image)
    for info, content in streams.entries(archive):
        if info.name in files:
            had = b"".join(content).decode(errors="replace")
            if info.name == "etc/environment":
                files[info.name] = enroot.saved_environment(image, had, original)
            elif enroot.is_rc(had):
                files[info.name] = had
        else:
            yield info, content
    for name, text in files.items():
        yield streams.header(name, len(text.encode())), [text.encode()]


def check_destination(path: str) -> None:
    """Raises if saving there would fail. That is checked before the command runs, which may take hours."""
    squashfs.toolset()
    directory = os.path.dirname(path)
    if path.endswith("/") or os.path.isdir(path):
        raise SdockerError(f"can't save to {path}: it is a directory", "name a file, such as image.sqsh")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise SdockerError(f"can't save to {path}: you can't write to {directory}", "create it, or choose another")


def write(path: str, archive: Iterable[bytes], plan: Description, original: Callable[[], Mapping[str, str]]) -> None:
    """Saves a container's files, whole or not at all. `original` gives what its image's /etc/environment sets."""
    members = _for_saving(archive, plan.image, original)
    with replacement.file(path) as partial:
        squashfs.pack(partial, members, level=3, hint=f"nothing was saved; is there room for {path}?")
