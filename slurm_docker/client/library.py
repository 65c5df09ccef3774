"""All the images that a user can run here, as the commands on images see them: the stores', and the node's."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from ..common.errors import NotFound, SdockerError
from ..plan import references
from ..store import archives, cleaning, exporting, pins, places, staging, writing
from ..store.index import Store, Stored, Stores
from ..store.writing import Writer
from ..wire import config, protocol
from ..wire import operations as op
from ..wire.run import FILE_IMAGE
from ..wire.store import FindImage, Name
from . import files, migration
from .callbacks import User
from .site import Site


def _row(name: Name) -> op.ImageInfo:
    if name.name.startswith(f"{FILE_IMAGE}/"):
        return op.ImageInfo(name.name.removeprefix(FILE_IMAGE), "", "", name.id, name.created, name.size)
    known = references.parse(name.name)
    return op.ImageInfo(known.short_repository, known.tag, name.digest, name.id, name.created, name.size)


def _shown(name: str) -> str:
    return name.removeprefix(FILE_IMAGE) if name.startswith(f"{FILE_IMAGE}/") else references.parse(name).short


def _digest_under(image: Stored, name: str) -> str:
    """A digest holds for every name in the repository that it came from."""
    if image.name is None or image.name.name.startswith(f"{FILE_IMAGE}/"):
        return ""
    is_same = references.parse(image.name.name).repository == references.parse(name).repository
    return image.name.digest if is_same else ""


class Library:
    def __init__(self, quiet: bool = False) -> None:
        self.user = User(quiet=quiet)
        # A login node has none.
        self.node = Site(self.user) if os.path.exists(protocol.SOCKET) else None
        of_node = self.node.ask(op.ReadPlaces()) if self.node else None
        self.config = references.checked(config.read())
        self.places = of_node or places.of_node(self.config)
        self.stores = Stores(self.places)

    def allowed(self, text: str) -> str:
        """The whole name."""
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

    def _node(self, text: str) -> Site:
        if self.node is None or files.is_file(text):
            raise NotFound(f"No such image: {text}", "`sdocker images` lists those that you can run here")
        return self.node

    def is_public(self, text: str) -> bool:
        return not (files.is_file(text) or self.find(text) or self._node(text).ask(op.LocateImage(text)).is_own)

    def listing(self) -> list[op.ImageInfo]:
        """The newest first. Of several with one name, only the one that would run."""
        stored = [_row(name) for store in self.stores.all for name in store.names()]
        rows: dict[object, op.ImageInfo] = {}
        for row in (*stored, *(self.node.ask(op.ListImages()) if self.node else ())):
            rows.setdefault((row.repository, row.tag or row.digest), row)
        return sorted(rows.values(), key=lambda row: -row.created)

    def inspect(self, text: str) -> dict[str, object]:
        """In the form of Docker's `inspect`, with the image's History if it is in a store."""
        if files.is_file(text):
            image_id, settings, size = files.describe(text)
            is_unverified = False
            names: list[Name] = []
        elif stored := self.find(text):
            stored.check_whole()
            image_id, settings, size = stored.entry.id, stored.config(), sum(map(os.path.getsize, stored.paths()))
            is_unverified = stored.is_unverified()
            # Finding an image's other names means reading them all.
            names = [stored.name] if stored.name else [name for name in stored.store.names() if name.id == image_id]
        else:
            return self._node(text).ask(op.InspectImage(text))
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
        """As OCI's config has it, the oldest first."""
        if files.is_file(text):
            return tuple(files.describe(text)[1].get("history") or ())
        stored = self.find(text)
        return tuple(stored.config().get("history") or ()) if stored else self._node(text).ask(op.ReadHistory(text))

    def writing(self) -> contextlib.AbstractContextManager[Writer]:
        return writing.opened(self.stores.own, self.places)

    def name(self, writer: Writer, image: Stored, names: Sequence[str]) -> None:
        """Without a name it could not be listed."""
        for name in names or [str(references.parse(f"unnamed:{image.entry.id[-64:][:12]}"))]:
            writer.name(image, name, _digest_under(image, name))
            pins.forget_agreement(writer.store, name)

    def from_node(self, writer: Writer, text: str) -> Stored:
        node = self._node(text)
        found = node.ask(op.LocateImage(text))
        stored = writer.store.find(found.id)
        if stored is None or stored.is_unverified() or not stored.is_whole():
            self.user.progress(f"copying {text} from this node into {writer.store.path}")
            with archives.opened(text, node.download(op.SaveImages((text,)))) as (image, *_):
                stored = writer.add_packed(image, found.id)
        if found.is_own:
            self.name(writer, stored, [self.allowed(text)])
            with contextlib.suppress(SdockerError):
                node.ask(op.RemoveImage(text, force=True))
        return stored

    def own_copy(self, writer: Writer, text: str) -> Stored:
        """The image in the user's own store. A private one of release 0.1's moves there for good."""
        if files.is_file(text):
            references.check_files_allowed(self.config)
            return files.add_to(writer, text)
        stored = self.find(text)
        return writer.add_stored(stored)._replace(name=stored.name) if stored else self.from_node(writer, text)

    def readable(self, text: str) -> Stored:
        """The image in any store, for what is to be made of it."""
        stored = None if files.is_file(text) else self.find(text)
        if stored is None:
            with self.writing() as writer:
                return self.own_copy(writer, text)
        stored.check_whole()
        if stored.needs_migration() and os.access(stored.store.path, os.W_OK):
            stored = migration.migrated(stored, self.places, self.user.progress)
        if stored.is_unverified():
            self.user.warn(f"{text} was stored by release 0.2, which could lose files; if you can, make it again")
        return stored

    def upload(self, image_id: str) -> Iterator[bytes]:
        return exporting.packed(self.readable(image_id)).upload()

    def pull(self, text: str) -> op.Pulled:
        before = self.find(text)
        was_sound = before is None or (before.is_whole() and not before.is_unverified())
        if self.node:
            answer = self.node.ask(op.PullImage(text))
            return op.Pulled(answer.digest, answer.is_new or not was_sound)
        found = self.user.find_image(FindImage(self.allowed(text), self.places, "always"))
        is_same = before and found.image and before.entry.id == found.image.id
        return op.Pulled(found.digest, not (is_same and was_sound))

    def collect(self, store: Store, only: str = "") -> int:
        """Returns the bytes freed."""
        grace = cleaning.SITE_GRACE_SECONDS * (store.path in self.places.site_stores)
        if (freed := cleaning.collect(store, only, grace)) is None:
            self.user.progress(f"something is being written to {store.path}; `sdocker image prune` frees space later")
        return freed or 0

    def _remove_stored(self, stored: Stored, key: str, force: bool) -> list[str]:
        store, image_id = stored.store, stored.entry.id
        names = [stored.name] if stored.name else [name for name in store.names() if name.id == image_id]
        if "@" in key and stored.name and stored.name.name != key:
            names = store.names_by_digest(key)
        if len(names) > 1 and not force:
            listed = ", ".join(_shown(name.name) for name in names[:5])
            raise SdockerError(f"{image_id[7:19]} has several names: {listed}", "give one of them, or -f to remove all")
        try:
            for name in names:
                cleaning.unname(store, name.name)
            self.collect(store, image_id)
        except OSError as error:
            raise staging.cannot_write(store, error) from None
        if job := pins.pinned(store).get(image_id):
            self.user.progress(
                f"job {job} may be reading it; `sdocker image prune` frees its space when that has ended"
            )
        deleted = [f"Deleted: {image_id}"] * (store.entry(image_id) is None)
        return [*(f"Untagged: {_shown(name.name)}" for name in names), *deleted]

    def remove(self, text: str, force: bool) -> Sequence[str]:
        """Returns the lines to print."""
        if stored := self.find(text):
            if stored.store in self.stores.writable:
                return self._remove_stored(stored, self._key(text), force)
            self.user.progress(f"{text} stays, as it is in the site's store {stored.store.path}")
            return []
        if files.is_file(text) and os.path.exists(files.path_of(text)):
            return [f"Untagged: {files.path_of(text)}"]  # Nothing has been made of that file.
        return self._node(text).ask(op.RemoveImage(text, force))
