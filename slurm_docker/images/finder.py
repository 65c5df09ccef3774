"""Gets the image that a request names: from a file, the user's stores, the node's Docker, or a registry."""

import hashlib
import os
from typing import TYPE_CHECKING, Literal

from ..common.errors import NoImage, SdockerError
from ..common.frozen import replace
from ..plan import mounts, references
from ..plan.model import EMPTY_IMAGE
from ..plan.references import Reference
from ..wire import config as policy
from ..wire.run import FILE_IMAGE, RunRequest
from ..wire.store import Version
from ..wire.values import Image
from . import node_images, pins, places
from .index import Stored, Stores

if TYPE_CHECKING:
    from .callbacks import User

Fetch = Literal["never", "missing", "always"]


def _is_current(stored: Stored, version: str) -> bool:
    """Whether to use it rather than fetch it again. `version` is that of the archive that it is made of, if any."""
    if version:
        return stored.digest() == version and stored.is_whole() and not stored.is_unverified()
    # One that came from no registry can't be fetched again, so its damage is reported when it is used.
    return not stored.digest() or stored.is_whole()


class Finder:
    def __init__(self, user: "User", request: RunRequest) -> None:
        self.user = user
        self.request = request
        self.config = references.checked(policy.read())
        self.stores = Stores(places.of_node(self.config))

    def _in_stores(self, name: str, fetch: Fetch, version: str = "") -> Stored | None:
        """Returns the image ready for this job to read. An archive's name comes with the archive's version."""
        stored = self.stores.find(name)
        if stored and not _is_current(stored, version):
            stored = None
        if fetch == "always" or (fetch == "missing" and not stored):
            stored = self.user.fetch(self.stores, name, version, fetch == "always")
        if stored is None or self.request.dry_run:
            return stored
        if stored.store is self.stores.own:
            pins.pin(stored.store, stored.entry.id)
        stored.check_whole()
        if stored.needs_migration():
            from . import migration

            return migration.migrated(stored, self.stores.places, self.user.progress)
        return stored

    def _present(self, text: str) -> Stored | None:
        """Finds an image by its whole name or its ID, without asking a registry."""
        return self._in_stores(text, "never") or node_images.find(text, self.user.progress, self.config)

    def _has_only_refused_names(self, image_id: str) -> bool:
        """An image in a store is not allowed by its ID if the policy refuses it by all of its names."""
        stored = self.stores.find(image_id)
        names = [name.name for name in stored.store.names() if name.id == stored.entry.id] if stored else []
        return bool(names) and all(
            not name.startswith(f"{FILE_IMAGE}/") and references.refusal(references.parse(name), self.config)
            for name in names
        )

    def _by_name(self, text: str, pull: Fetch) -> Stored | None:
        is_id = references.is_id(text)
        if not is_id and (refusal := references.refusal(references.parse(text), self.config)):
            raise refusal
        if is_id and self._has_only_refused_names(text):
            raise SdockerError(f"this site's policy does not allow the image {text}", "ask the admins, or use another")
        if (is_id or pull != "always" or self.request.dry_run) and (found := self._present(text)):
            return found
        if is_id:
            raise NoImage(f"no image that you may run has the ID {text} on this node", "use a name")
        if pull == "never":
            raise NoImage(f"the image {text} is not on this node", "leave out --pull never")
        return None if self.request.dry_run else self._in_stores(text, pull)

    def _agreed(self, name: Reference, found: Stored) -> Stored | None:
        """Returns the version that the step's first rank found, on whichever node that was."""
        settings = replace(found.image(""), id="", parts=())
        fingerprint = hashlib.sha256(ascii((settings, found.layers())).encode()).hexdigest()[:32]
        offer = Version(fingerprint, found.entry.id, found.digest(), os.uname().nodename)
        try:
            first = pins.agree(self.stores.own, str(name), offer)
        except OSError as error:
            if os.environ.get("SLURM_PROCID") == "0":
                self.user.warn(f"can't make sure that all ranks run one version of {name}: {error}")
            return found
        if first.fingerprint == fingerprint:
            return found
        cause = "it came from no registry"
        try:
            if references.is_id(first.id) and (same := self._present(first.id)):
                return same
            if first.digest:
                return self._by_name(f"{name.repository}@{first.digest}", "missing")
        except SdockerError as error:
            cause = error.message
        nodes = f"{offer.node} than on {first.node[:80]}"
        self.user.warn(f"{name.short} is another image on {nodes}, and that one can't be had: {cause}")
        return found

    def _of_file(self) -> Image:
        references.check_files_allowed(self.config)
        text = self.request.image
        _, version, path = text.split(":", 2)
        # The container would see the directory as it would a mount of it.
        if os.path.isdir(path) and (refusal := mounts.source_refusal(path, "user", self.config)):
            raise refusal
        if self.request.is_squashfs:
            return Image(path, f"sha256:{hashlib.sha256(os.fsencode(text)).hexdigest()}", parts=(text,))
        found = self._in_stores(FILE_IMAGE + path, "never" if self.request.dry_run else "missing", version)
        return found.image(path) if found else Image(path, "")

    def image(self) -> Image:
        """Returns the request's image. In a dry run, one that is not there yet has no ID."""
        request = self.request
        if request.image == EMPTY_IMAGE:
            return Image(EMPTY_IMAGE, f"sha256:{hashlib.sha256().hexdigest()}")
        if request.image.startswith(FILE_IMAGE) and ":/" in request.image:
            return self._of_file()
        name = None if references.is_id(request.image) else references.parse(request.image)
        text = str(name or request.image)
        found = self._by_name(text, request.pull)
        is_rank = request.task.launch and request.task.variables.get("SLURM_STEP_ID", "").isdecimal()
        if name and found and is_rank and not request.dry_run:
            found = self._agreed(name, found)
        return found.image(text) if found else Image(text, "")
