"""All the images that a user can run here, as the commands on images see them: the stores', and the node's."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..common.errors import Conflict, NotFound, SdockerError
from ..plan import references
from ..wire import config, sdockerd
from ..wire.run import FILE_IMAGE
from ..wire.site import NodeImage, RemovePrivateImage
from ..wire.store import Name
from . import build_cache, cleanup, downloads, files, migration, node_images, pins, places, staging, writers
from .callbacks import User
from .index import Store, Stored, Stores
from .writers import Writer

# The repository of the images that were given no name.
UNNAMED = "unnamed"


class ImageInfo(NamedTuple):
    repository: str
    tag: str
    digest: str
    id: str
    created: int
    size: int

    def matches(self, pattern: str) -> bool:
        pattern = pattern.removeprefix("docker.io/").removeprefix("library/")
        names = (self.repository, f"{self.repository}:{self.tag}", f"{self.repository}@{self.digest}")
        return any(fnmatch.fnmatchcase(name, pattern) for name in names)


class Pulled(NamedTuple):
    digest: str
    is_new: bool


def _missing(text: str) -> NotFound:
    return NotFound(f"No such image: {text}", "`sdocker images` lists those that you can run here")


def _row(name: Name | NodeImage) -> ImageInfo:
    if name.name.startswith(f"{FILE_IMAGE}/"):
        return ImageInfo(name.name.removeprefix(FILE_IMAGE), "", "", name.id, name.created, name.size)
    known = references.parse(name.name)
    return ImageInfo(known.short_repository, known.tag, name.digest, name.id, name.created, name.size)


def _shown(name: str) -> str:
    return name.removeprefix(FILE_IMAGE) if name.startswith(f"{FILE_IMAGE}/") else references.parse(name).short


def _digest_under(image: Stored, name: str) -> str:
    """Returns the digest that an image has under a name. It holds only in the repository that it came from."""
    if image.name is None or image.name.name.startswith(f"{FILE_IMAGE}/"):
        return ""
    is_same = references.parse(image.name.name).repository == references.parse(name).repository
    return image.name.digest if is_same else ""


class Library:
    def __init__(self, quiet: bool = False) -> None:
        self.user = User(quiet=quiet)
        self.config = references.checked(config.read())
        self.places = places.of_node(self.config)
        self.stores = Stores(self.places)

    def allowed(self, text: str) -> str:
        """Returns the whole name, unless the policy refuses it."""
        if refusal := references.refusal(name := references.parse(text), self.config):
            raise refusal
        return str(name)

    def new_name(self, text: str) -> str:
        if "@" in text or references.is_id(text):
            raise SdockerError(f"{text} can't be a tag", "write NAME or NAME:TAG")
        return self.allowed(text)

    def _key(self, text: str) -> str:
        if files.is_file(text):
            return FILE_IMAGE + files.path_of(text)
        return text if references.is_id(text) else self.allowed(text)

    def find(self, text: str) -> Stored | None:
        return self.stores.find(self._key(text))

    def _completed(self, text: str) -> str:
        """Returns the ID that a few digits begin, unless they are also a name."""
        if not re.fullmatch(r"[0-9a-f]{4,11}", text) or self.find(text):
            return text
        ids = {name.id for store in self.stores.all for name in store.names() if name.id.startswith(f"sha256:{text}")}
        if len(ids) > 1:
            raise SdockerError(f"the IDs of {len(ids)} images begin with {text}", "give more digits")
        return ids.pop() if ids else text

    def _anywhere(self, text: str) -> Stored:
        """Finds an image in the stores, or else in the node's Docker."""
        text = self._completed(text)
        stored = self.find(text) or node_images.find(text, self.user.progress, self.config)
        if stored is None and references.is_id(text):
            # A container's image may have left Docker since the container started.
            stored = node_images.converted(text, self.config)
        if stored is None:
            raise _missing(text)
        return stored

    def listing(self) -> list[ImageInfo]:
        """Lists the images, the newest first. Of several with one name, it has only the one that would run."""
        stored = [_row(name) for store in self.stores.all for name in store.names()]
        rows: dict[object, ImageInfo] = {}
        for row in (*stored, *map(_row, node_images.listing(self.config))):
            rows.setdefault((row.repository, row.tag or row.digest), row)
        return sorted(rows.values(), key=lambda row: -row.created)

    def inspect(self, text: str) -> dict[str, object]:
        """Describes an image as Docker's `inspect` does."""
        if files.is_file(text):
            image_id, settings, size = files.describe(text)
            is_unverified = False
            names: list[Name] = []
        else:
            stored = self._anywhere(text)
            stored.check_whole()
            image_id = stored.entry.id
            settings = stored.config()
            size = sum(map(os.path.getsize, stored.paths()))
            is_unverified = stored.is_unverified()
            # Finding an image's other names means reading them all.
            names = [stored.name] if stored.name else [name for name in stored.store.names() if name.id == image_id]
        rows = [row for row in map(_row, names) if not row.repository.startswith("/")]
        return {
            "Id": image_id,
            "RepoTags": sorted(f"{row.repository}:{row.tag}" for row in rows if row.tag),
            "RepoDigests": sorted({f"{row.repository}@{row.digest}" for row in rows if row.digest}),
            **{
                key.capitalize(): settings.get(key) or ""
                for key in ("comment", "created", "author", "architecture", "os")
            },
            "Config": settings.get("config") or {},
            "Size": size,
            "Unverified": is_unverified,
            "RootFS": {"Type": "layers", "Layers": settings["rootfs"]["diff_ids"]},
        }

    def history(self, text: str) -> tuple[dict[str, object], ...]:
        """Returns the steps in an image's config, the oldest first."""
        if files.is_file(text):
            return tuple(files.describe(text)[1].get("history") or ())
        return tuple(self._anywhere(text).config().get("history") or ())

    def writing(self) -> contextlib.AbstractContextManager[Writer]:
        return writers.opened(self.stores.own, self.places)

    def name(self, writer: Writer, image: Stored, names: Sequence[str]) -> None:
        """Gives an image these names. With none it gets one of `unnamed`, so that it can be listed."""
        for name in names or [str(references.parse(f"{UNNAMED}:{image.entry.id[-64:][:12]}"))]:
            writer.name(image, name, _digest_under(image, name))
            pins.forget_agreement(writer.store, name)

    def own_copy(self, writer: Writer, text: str) -> Stored:
        """Returns the image in the user's own store, and copies it there if need be."""
        if files.is_file(text):
            references.check_files_allowed(self.config)
            return files.add_to(writer, text)
        stored = self._anywhere(text)
        return writer.add_stored(stored)._replace(name=stored.name)

    def tag(self, source: str, target: str) -> None:
        name = self.new_name(target)
        with self.writing() as writer:
            self.name(writer, self.own_copy(writer, source), [name])

    def readable(self, text: str) -> Stored:
        """Returns the image from any store, checked and updated, so that its files can be read."""
        if files.is_file(text):
            with self.writing() as writer:
                return self.own_copy(writer, text)
        stored = self._anywhere(text)
        stored.check_whole()
        if stored.needs_migration():
            stored = migration.migrated(stored, self.places, self.user.progress)
        if stored.is_unverified():
            self.user.warn(f"{text} was stored by release 0.2, which could lose files; if you can, make it again")
        return stored

    def pull(self, text: str) -> Pulled:
        before = self.find(text)
        was_sound = before is None or (before.is_whole() and not before.is_unverified())
        stored = self.user.fetch(self.stores, self.allowed(text), "", always=True)
        is_same = before and before.entry.id == stored.entry.id
        return Pulled(stored.digest(), not (is_same and was_sound))

    def collect(self, store: Store, only: str = "") -> int:
        """Returns the bytes freed."""
        grace = cleanup.SITE_GRACE_SECONDS if store.path in self.places.site_stores else 0
        if (freed := cleanup.collect(store, only, grace)) is None:
            self.user.progress(f"something is being written to {store.path}; `sdocker image prune` frees space later")
        return freed or 0

    def _remove_stored(self, stored: Stored, key: str, force: bool) -> list[str]:
        store = stored.store
        image_id = stored.entry.id
        names = [stored.name] if stored.name else [name for name in store.names() if name.id == image_id]
        if "@" in key and stored.name and stored.name.name != key:
            names = store.names_by_digest(key)
        if len(names) > 1 and not force:
            listed = ", ".join(_shown(name.name) for name in names[:5])
            raise Conflict(f"{image_id[7:19]} has several names: {listed}", "give one of them, or -f to remove all")
        try:
            for name in names:
                cleanup.unname(store, name.name)
            self.collect(store, image_id)
        except OSError as error:
            raise staging.cannot_write(store, error) from None
        if job := pins.pinned(store).get(image_id):
            self.user.progress(
                f"job {job} may be reading it; `sdocker image prune` frees its space when that has ended"
            )
        lines = [f"Untagged: {_shown(name.name)}" for name in names]
        if store.entry(image_id) is None:
            lines.append(f"Deleted: {image_id}")
        return lines

    def remove(self, text: str, force: bool) -> Sequence[str]:
        """Returns the lines to print."""
        text = self._completed(text)
        if stored := self.find(text):
            if stored.store in self.stores.writable:
                return self._remove_stored(stored, self._key(text), force)
            self.user.progress(f"{text} stays, as it is in the site's store {stored.store.path}")
            return []
        if files.is_file(text) and os.path.exists(files.path_of(text)):
            return [f"Untagged: {files.path_of(text)}"]  # Nothing has been made of that file.
        in_docker = None if files.is_file(text) else node_images.locate(text)
        if in_docker is None:
            raise _missing(text)
        if in_docker.is_private:
            sdockerd.ask(RemovePrivateImage(in_docker.name))
            return [f"Untagged: {_shown(in_docker.name)}"]
        self.user.progress(f"{text} stays for the node's other users, as it is public")
        return []

    def prune(self, cached_too: bool, ids: Sequence[str] | None = None) -> tuple[list[str], int]:
        """Removes these images, or else those with no name, and frees what is not needed. Returns lines and bytes."""
        stores = [store for store in self.stores.writable if os.path.isdir(store.path)]

        def size() -> int:
            return sum(cleanup.usage(store).size for store in stores) + build_cache.size(self.stores.own)

        before = size()
        if cached_too and self.stores.cache:
            for name in self.stores.cache.names():
                cleanup.unname(self.stores.cache, name.name)
        unnamed = [f"{UNNAMED}:{row.tag}" for row in self.listing() if row.repository == UNNAMED]
        lines = [line for name in (unnamed if ids is None else ids) for line in self.remove(name, force=True)]
        for store in stores:
            self.collect(store)
            cleanup.remove_old_claims(store)
            before += downloads.prune(store)
        build_cache.prune(self.stores.own, everything=cached_too)
        return lines, max(0, before - size())
