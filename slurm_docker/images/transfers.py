"""Brings whole images into the user's store from an archive, and out of it to an archive or a registry."""

import os
import tempfile
from collections.abc import Iterator, Sequence

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan import references
from ..plan.references import Reference
from . import archives, exports, files, skopeo, uploads, writers
from .index import Stored
from .library import Library


def load(known: Library, path: str) -> Iterator[str]:
    """Loads the file, or else stdin. Yields Docker's line for each name."""
    references.check_files_allowed(known.config)
    with known.writing() as writer:
        if (os.path.isfile(path) or os.path.isdir(path)) and files.resolve(os.path.abspath(path)).is_squashfs:
            loaded = [(files.add_to(writer, os.path.abspath(path)), list[str]())]
        else:
            with archives.opened(path) as found:
                names = [[*map(known.allowed, image.names)] for image in found]
                loaded = [*zip(map(writer.add_packed, found), names, strict=True)]
        for stored, own in loaded:
            known.name(writer, stored, own)
            yield from [f"Loaded image: {references.parse(name).short}" for name in own]
            if not own:
                yield f"Loaded image ID: {stored.entry.id}"


def save(known: Library, images: Sequence[str]) -> Iterator[bytes]:
    """Returns an archive of Docker's."""
    names = ["" if files.is_file(text) or references.is_id(text) else known.allowed(text) for text in images]
    return exports.docker_archive([*zip(map(known.readable, images), names, strict=True)])


def to_push(known: Library, text: str, all_tags: bool) -> list[Reference]:
    name = references.parse(known.new_name(text))
    rows = known.listing() if all_tags else []
    tags = [row.tag for row in rows if row.repository == name.short_repository and row.tag]
    return [references.parse(f"{name.repository}:{tag}") for tag in tags or [name.tag]]


def _record_digest(known: Library, image: Stored, name: Reference, digest: str) -> None:
    """Makes the digest a name of the image, in the store that has it."""
    if image.store not in known.stores.writable:
        return
    with writers.opened(image.store, known.places) as writer:
        # The tag may be one of the node's Docker, or may have been moved during the push.
        tagged = image.store.find(str(name))
        if tagged and tagged.entry.id == image.entry.id:
            writer.name(tagged, str(name), digest)
        elif image.store.entry(image.entry.id):
            writer.name(image, str(replace(name, digest=digest)), digest)


def push(known: Library, name: Reference) -> str:
    """Sends the image of this name to its registry, and returns its digest there."""
    image = known.readable(str(name))
    session = skopeo.Session(name.registry, known.places, known.user.login(name.registry), known.user.progress)
    try:
        with tempfile.TemporaryDirectory(prefix="sdocker-push-") as scratch:
            digest = uploads.Upload(image, scratch).send(name, session)
    except OSError as error:
        hint = f"the new layers need room in {tempfile.gettempdir()}; name another directory with TMPDIR"
        raise SdockerError(f"can't push {name.short}: {error}", hint) from None
    try:
        _record_digest(known, image, name, digest)
    except SdockerError as error:
        known.user.warn(f"{name.short} was pushed, but its digest is not noted: {error.message}")
    return digest
