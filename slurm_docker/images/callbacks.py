"""What the node may ask of the user's process while it plans."""

import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..common.errors import SdockerError, tell
from ..devices import observe
from ..wire.run import FILE_IMAGE, RunRequest
from ..wire.store import AgreeOnVersion, FindImage, FoundImage, Version
from ..wire.values import Image, Login
from . import pins
from .index import Stored, Stores

if TYPE_CHECKING:
    from ..wire.helpers import Inventory


def _note_use(stores: Stores, stored: Stored) -> None:
    if stored.store is stores.own:
        pins.pin(stores.own, stored.entry.id)
    elif stored.store is stores.cache and stored.name:
        # By these the least recently used are evicted.
        for path in (stored.store.name_path(stored.name.name), f"{stored.store.path}/names"):
            with contextlib.suppress(OSError):
                os.utime(path)


def _is_current(stored: Stored, version: str) -> bool:
    """Whether to use it rather than fetch it again. `version` is that of the archive that it is made of, if any."""
    digest = stored.name.digest if stored.name else ""
    if version:
        return digest == version and stored.is_whole() and not stored.is_unverified()
    # One that came from no registry can't be fetched again, so its damage is reported when it is used.
    return not digest or stored.is_whole()


class User:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet

    def progress(self, line: str) -> None:
        if not self._quiet:
            tell(line)

    def warn(self, text: str) -> None:
        tell(f"warning: {text}")

    def fetch(self, stores: Stores, name: str, version: str, had: Stored | None, question: FindImage) -> Stored | None:
        from . import fetching

        return fetching.Fetch(stores, self, name, version).run(had, question)

    def _fetch_or_explain(
        self, stores: Stores, name: str, version: str, had: Stored | None, question: FindImage
    ) -> Stored | None:
        try:
            return self.fetch(stores, name, version, had, question)
        except SdockerError as error:
            if had:
                had.check_whole()
                raise
            others = [each for each in stores.own.all_names(name) if each.name == name]
            if not others:
                raise
            hint = f"your store has it only for {others[0].architecture}; pull or build it on a node of this kind"
            raise SdockerError(error.message, hint) from None

    def _usable(self, stores: Stores, stored: Stored) -> Stored:
        stored.check_whole()
        if stored.needs_migration() and os.access(stored.store.path, os.W_OK):
            from . import migration

            return migration.migrated(stored, stores.places, self.progress)
        return stored

    def find_image(self, question: FindImage) -> FoundImage:
        stores, name, version = Stores(question.places), question.name, ""
        if name.startswith(FILE_IMAGE):
            _, version, path = name.split(":", 2)
            name = FILE_IMAGE + path
        had = stores.find(name)
        stored = had if had and _is_current(had, version) else None
        if question.fetch == "always" or (question.fetch == "missing" and not stored):
            stored = self._fetch_or_explain(stores, name, version, had, question)
        if stored and question.pins:
            _note_use(stores, stored)
            stored = self._usable(stores, stored)
        return stored.found(name) if stored else FoundImage()

    def agree(self, question: AgreeOnVersion) -> Version:
        store = Stores(question.places).own
        try:
            return pins.agree(store, question.name, question.offer)
        except OSError as error:
            if os.environ.get("SLURM_PROCID") == "0":
                self.warn(f"can't make sure that all ranks run one version of {question.name}: {error}")
            return question.offer

    def login(self, registry: str) -> Login | None:
        if not os.path.exists(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")):
            return None
        from . import logins

        try:
            return logins.find(registry)
        except SdockerError as error:
            # A desktop's credential helper is seldom on the nodes, and most images need no login.
            tell(f"warning: pulling without a login: {error.message}")
            return None

    def usable(self, devices: Sequence[str]) -> Sequence[str]:
        return [path for path, errors in zip(devices, observe.access_errors(devices), strict=True) if 0 in errors]

    def inventory(self) -> "Inventory":
        from ..devices import inventory
        from ..wire import config

        return inventory.query(config.read().gpus.nvml_timeout_seconds)

    def image(self, request: RunRequest) -> tuple[Image, list[int]]:
        """Returns the request's image, with a descriptor of each of its parts."""
        from . import files, finder

        image = finder.Finder(self, request).image()
        handles = []
        for part in image.parts:
            name, handle = files.handle(part)
            handles.append(handle)
            if name != part:
                raise SdockerError(f"{image.name} has changed while its container started", "try again")
        return image, handles
