"""Makes an image of what a container has changed, on top of the image that it ran."""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..common import streams
from ..common.errors import SdockerError
from ..images import archives, configs, instructions
from ..images.files import resolve
from ..images.index import Stored
from ..images.library import Library
from ..images.merger import Member
from ..images.writers import Writer
from ..plan import references
from ..wire import operations as op
from ..wire.store import LAYER
from ..wire.values import Image
from .container import ContainerFiles


class Note(NamedTuple):
    """What the user says of a new image."""

    changes: tuple[str, ...] = ()
    message: str = ""
    author: str = ""
    # These replace the image's settings of the same name, before the changes. Labels are added to the image's.
    settings: Mapping[str, Any] = {}


def with_layer(config: dict[str, Any], note: Note, command: str) -> bytes:
    """Returns the image's config with one more layer.

    The new layer is known by a random digest, as no archive of it is kept.
    """
    now = configs.stamp(time.time())
    step = {"created": now, "created_by": command, "comment": note.message, "author": note.author}
    layers = [*(config["rootfs"]["diff_ids"] or ()), f"sha256:{secrets.token_hex(32)}"]
    before = config.get("config") or {}
    settings = {**before, **note.settings}
    if "Labels" in note.settings:
        settings["Labels"] = (before.get("Labels") or {}) | (note.settings["Labels"] or {}) or None
    changed = {
        "created": now,
        "comment": note.message,
        "author": note.author,
        "config": instructions.apply(settings, note.changes),
        "history": [*(config.get("history") or ()), step],
        "rootfs": {"type": "layers", "diff_ids": layers},
    }
    return json.dumps(config | changed).encode()


def _base(library: Library, writer: Writer, image: Image) -> Stored | None:
    """Returns the image that the container ran, in the user's own store, or None if it can no longer be had."""
    with contextlib.suppress(SdockerError):
        if image.parts and not image.parts[0].startswith(LAYER):
            return library.own_copy(writer, image.name) if resolve(image.name).name == image.parts[0] else None
        return library.own_copy(writer, image.id)
    return None


def _new_names(library: Library, name: str) -> list[str]:
    references.check_files_allowed(library.config)
    return [library.new_name(name)] if name else []


def import_files(library: Library, path: str, name: str, note: Note) -> str:
    """Makes an image of a tar archive of files, which is at the path or else on stdin. Returns its ID."""
    names = _new_names(library, name)
    config = with_layer(configs.new_config(Image("", ""), (), 0), note, "")
    with archives.seekable(path) as file, library.writing() as writer:

        def members() -> Iterator[Member]:
            file.seek(0)
            return streams.entries(streams.chunks_of(file))

        stored = writer.add_layer(None, config, members)
        library.name(writer, stored, names)
    return stored.entry.id


def commit(library: Library, container: op.ContainerInfo, name: str, note: Note, pauses: bool) -> str:
    """Returns the image's ID."""
    names = _new_names(library, name)
    image = container.plan.image
    instructions.apply({}, note.changes)
    with library.writing() as writer:
        base = _base(library, writer, image)
        below = base.config() if base else configs.new_config(image, (), 0)
        config = with_layer(below, note, " ".join(container.metadata.arguments))
        with contextlib.closing(ContainerFiles(container.id, "read", pauses)) as files:
            stored = writer.add_layer(base, config, files.changes if base else files.members)
        library.name(writer, stored, names)
    return stored.entry.id


def commit_saved(library: Library, container: op.ContainerInfo, name: str, note: Note) -> str:
    """Commits a kept container that is not running, whose image has all its files already. Returns the new ID."""
    names = _new_names(library, name)
    with library.writing() as writer:
        base = library.own_copy(writer, container.plan.image.id)
        config = with_layer(base.config(), note, " ".join(container.metadata.arguments))
        stored = writer.add_layer(base, config, lambda: iter(()))
        library.name(writer, stored, names)
    return stored.entry.id
