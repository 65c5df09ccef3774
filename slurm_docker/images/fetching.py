"""Brings an image into one of the user's stores, from a registry or an archive, once for all who ask."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import show_size
from ..plan import references
from ..wire.run import FILE_IMAGE
from ..wire.store import FindImage, Places
from ..wire.values import Login
from . import archives, claims, cleaning, downloads, pins, registry, skopeo, staging, writing
from .callbacks import User
from .index import Store, Stored, Stores

# Compressed, an image takes about a third of its size.
UNPACKED_PER_BYTE = 4


class Fetch:
    def __init__(self, stores: Stores, user: User, name: str, version: str = "") -> None:
        """An archive's name has its path, and `version` tells whether it has changed."""
        self.stores, self.user, self.name, self.version = stores, user, name, version
        self.label = name.removeprefix(FILE_IMAGE) if version else name
        self.login: Login | None = None

    @contextlib.contextmanager
    def _naming_the_image(self) -> Iterator[None]:
        try:
            yield
        except skopeo.Failed:
            raise
        except SdockerError as error:
            raise SdockerError(f"can't use {self.label}: {error.message}", error.hint) from None

    def _import(self, writer: writing.Writer) -> Stored:
        with archives.opened(self.label) as images:
            if len(images) > 1:
                hint = "`sdocker load` it, and run one by its name"
                raise SdockerError(f"{self.label} holds {len(images)} images", hint)
            with self._naming_the_image():
                return writer.name(writer.add_packed(images[0]), self.name, self.version)

    def _pull(self, writer: writing.Writer, places: Places, progress: Callable[[str], None]) -> Stored:
        name = references.parse(self.name)
        directory = downloads.directory(writer.store, self.label)
        try:
            with self._naming_the_image():
                remote = registry.find(name, places, self.login, directory, progress)
                remote.download(writer.lacking(remote.image))
                stored = writer.name(writer.add_packed(remote.image), self.name, remote.digest)
        except skopeo.Failed as error:
            if full := re.search(r"no space left on device|disk quota exceeded", error.message):
                downloads.remove(directory)
                raise staging.cannot_write(writer.store, OSError(errno.ENOSPC, full[0])) from None
            downloads.keep_finished(directory)
            raise references.pull_failure(name, error.message) from None
        except (SdockerError, OSError):
            # The same layers would fail in the same way.
            downloads.remove(directory)
            raise
        downloads.remove(directory)
        return stored

    def _work(self, store: Store, progress: Callable[[str], None]) -> None:
        places = self.stores.places
        if store is self.stores.cache:
            places = replace(places, max_size=min(places.max_size, UNPACKED_PER_BYTE * places.cache_size))
        self.user.progress(f"{'importing' if self.version else 'pulling'} {self.label} on {os.uname().nodename}")
        with writing.opened(store, places) as writer:
            stored = self._import(writer) if self.version else self._pull(writer, places, progress)
        if store is self.stores.cache:
            self._fit(stored)
        if not self.version:
            self.user.progress(f"pulled {self.label}")

    def _fit(self, stored: Stored) -> None:
        limit = self.stores.places.cache_size
        is_too_large = bool(stored.name and stored.name.size > limit)
        if is_too_large:
            cleaning.unname(stored.store, self.name)
        cleaning.shrink(stored.store, limit, self.name)
        if is_too_large:
            cause = f"{self.label} takes more than the {show_size(limit)} that you may keep on a node"
            raise SdockerError(cause, "name a directory on shared storage with SDOCKER_STORE")

    def _destination(self, existing: Stored | None) -> Store:
        """One that is looked into no later than the one that has the name now."""
        stores = self.stores
        is_for_cache = not stores.is_named and (existing is None or existing.store is stores.cache)
        return stores.cache if stores.cache and is_for_cache else stores.own

    def _current(self, store: Store) -> Stored | None:
        # Opening a directory makes an NFS client forget which names it has found missing.
        for directory in ("names", "images", "layers"):
            with contextlib.suppress(OSError):
                os.close(os.open(f"{store.path}/{directory}", os.O_RDONLY))
        stored = store.find(self.name)
        if stored is None or stored.name is None or self.version not in ("", stored.name.digest):
            return None
        return stored if stored.is_whole() and not stored.is_unverified() else None

    def run(self, existing: Stored | None, question: FindImage) -> Stored | None:
        self.login = None if self.version else self.user.login(references.parse(self.name).registry)
        store = self._destination(existing)

        def work(progress: Callable[[str], None]) -> None:
            if question.fetch == "always" or not self._current(store):
                self._work(store, progress)

        for _ in range(3):
            try:
                pins.make_directory(store, "claims")
            except OSError as error:
                raise staging.cannot_write(store, error) from None
            claims.once(store, self.label, work, self.user.progress)
            if stored := self._current(store):
                return stored
        raise SdockerError(f"{self.label} was removed just after it was fetched", "try again")
