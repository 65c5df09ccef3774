"""Brings an image into the user's store, from a registry or an archive, once for all who ask."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator

from ..common.errors import SdockerError
from ..common.files import refresh
from ..plan import references
from ..wire.run import FILE_IMAGE
from ..wire.values import Login
from . import archives, claims, downloads, pins, registry, skopeo, staging, writers
from .callbacks import User
from .index import Stored, Stores


class Fetch:
    def __init__(self, stores: Stores, user: User, name: str, version: str = "") -> None:
        """For an archive, `name` has its path, and `version` tells whether it has changed."""
        self.stores = stores
        self.user = user
        self.name = name
        self.version = version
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

    def _import(self, writer: writers.Writer) -> None:
        with archives.only_image(self.label) as image, self._naming_the_image():
            writer.name(writer.add_packed(image), self.name, self.version)

    def _pull(self, writer: writers.Writer, progress: Callable[[str], None]) -> None:
        name = references.parse(self.name)
        directory = downloads.directory(writer.store, self.label)
        try:
            with self._naming_the_image():
                remote = registry.find(name, writer.places, self.login, directory, progress)
                with remote.downloading(writer.lacking(remote.image)):
                    stored = writer.add_packed(remote.image)
                writer.name(stored, self.name, remote.digest)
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

    def _work(self, progress: Callable[[str], None]) -> None:
        self.user.progress(f"{'importing' if self.version else 'pulling'} {self.label} on {os.uname().nodename}")
        with writers.opened(self.stores.own, self.stores.places) as writer:
            if self.version:
                self._import(writer)
            else:
                self._pull(writer, progress)
                self.user.progress(f"pulled {self.label}")

    def _current(self) -> Stored | None:
        for directory in ("names", "images", "layers"):
            refresh(f"{self.stores.own.path}/{directory}")
        stored = self.stores.own.find(self.name)
        if stored is None or stored.name is None or self.version not in ("", stored.name.digest):
            return None
        return stored if stored.is_whole() and not stored.is_unverified() else None

    def _once(self, always: bool) -> Stored:
        self.login = None if self.version else self.user.login(references.parse(self.name).registry)
        store = self.stores.own

        def work(progress: Callable[[str], None]) -> None:
            if always or not self._current():
                self._work(progress)

        for _ in range(3):
            try:
                pins.make_directory(store, "claims")
            except OSError as error:
                raise staging.cannot_write(store, error) from None
            claims.once(store, self.label, work, self.user.progress)
            if stored := self._current():
                return stored
        raise SdockerError(f"{self.label} was removed just after it was fetched", "try again")

    def run(self, always: bool) -> Stored:
        """Returns the image. Unless `always` is set, one that another task has just fetched will do."""
        try:
            return self._once(always)
        except SdockerError as error:
            if had := self.stores.find(self.name):
                had.check_whole()
                raise
            others = [each for each in self.stores.own.all_names(self.name) if each.name == self.name]
            if not others:
                raise
            hint = f"your store has it only for {others[0].architecture}; pull or build it on a node of this kind"
            raise SdockerError(error.message, hint) from None
