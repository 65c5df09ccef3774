"""Gets the image that a request names: from the user's stores, the node's Docker, a registry, or the user's file."""

import hashlib
import os
import re
import time
from typing import Literal

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan import references
from ..plan.model import EMPTY_IMAGE
from ..plan.references import Reference
from ..runtime import images
from ..runtime.images import Stored
from ..store import places
from ..wire.run import RunRequest
from ..wire.store import LAYER, MAX_FILES, AgreeOnVersion, FindImage, FoundImage, Version
from ..wire.values import Allocation, Image
from . import loads, pulls
from .store import ImageStore

RANKS_SECONDS = 2
Fetch = Literal["never", "missing", "always"]


class Finder:
    """With `pins`, the user's job is going to read what is found."""

    def __init__(self, store: ImageStore, pins: bool = False) -> None:
        self.store, self.pins = store, pins

    def in_stores(self, text: str, fetch: Fetch = "never", is_shared: bool = False) -> FoundImage | None:
        """The client's word is safe to take, as the files are opened and read with its user's rights."""
        if self.store.places is None:
            return None
        found = self.store.peer.find_image(FindImage(text, self.store.places(), fetch, is_shared, self.pins))
        if found.image is None:
            return None
        is_stack = 0 < len(found.image.parts) <= MAX_FILES and all(part.startswith(LAYER) for part in found.image.parts)
        if not is_stack or not re.fullmatch(r"sha256:[0-9a-f]{64}", found.image.id):
            raise SdockerError(f"the store's entry for {text[:200]} is damaged", "remove the image, and make it again")
        return replace(found, image=replace(found.image, copy="", owner=""))

    def _on_node(self, stored: Stored, name: Reference | None) -> FoundImage:
        self.store.hold(stored.image.id)
        digest = (name.digest or images.digest_among(stored.digests, name)) if name else ""
        return FoundImage(stored.image, digest, tuple(stored.details["RootFS"].get("Layers") or ()))

    def present(self, text: str) -> FoundImage | None:
        """`text` is a name or an ID."""
        name = None if references.is_id(text) else self.store.allowed(text)
        if found := self.in_stores(str(name or text)):
            return found
        on_node = self.store.take(lambda: self.store.find(text))
        return self._on_node(on_node.stored, name) if on_node else None

    def pulled(self, name: Reference, fetch: Fetch) -> FoundImage:
        """The node's Docker pulls only what everyone may have, and replaces nothing of an admin's."""
        store = self.store
        public, own = store.public(name), store.own(name)
        is_admins = bool(store.places) and pulls.is_admins(store, public, name)
        if public and is_admins and not name.digest and not public.stored.came_from(name):
            # The registry's image of this name, if it has one, is a stranger's.
            store.peer.progress(f"warning: {name.short} was put on this node by hand, so it is not pulled")
            return self.present(str(name)) or self._on_node(public.stored, name)
        is_shared = not (is_admins or own) and places.is_shared(name.registry, store.config, store.engine.info())
        found = self.in_stores(str(name), fetch, is_shared)
        if found is None and store.places and not is_shared:
            raise SdockerError(f"{name} was not fetched", "try again")
        found = found or self._on_node(pulls.pull(store, name, fetch == "always").stored, name)
        if own:
            # As in Docker, the name now means what the registry has.
            images.remove(store.engine, own.tag, force=True)
        return found

    def by_name(self, text: str, pull: Fetch) -> FoundImage:
        is_id = references.is_id(text)
        # An image that the pull may replace must be free to make room for it.
        if (is_id or pull != "always") and (found := self.present(text)):
            return found
        if is_id:
            raise SdockerError(f"no image that you may run has the ID {text} on this node", "use a name")
        if pull == "never":
            raise SdockerError(f"the image {text} is not on this node", "leave out --pull never")
        return self.pulled(self.store.allowed(text), pull)

    def agreed(self, name: Reference, found: FoundImage) -> FoundImage:
        """The version that the step's first rank found, on whichever node that was."""
        assert found.image and self.store.places
        settings = replace(found.image, name="", id="", parts=())
        fingerprint = hashlib.sha256(ascii((settings, found.layers)).encode()).hexdigest()[:32]
        offer = Version(fingerprint, found.image.id, found.digest, os.uname().nodename)
        first = self.store.peer.agree(AgreeOnVersion(str(name), self.store.places(), offer))
        if first.fingerprint == fingerprint:
            return found
        cause = "it came from no registry"
        try:
            if references.is_id(first.id) and (same := self.present(first.id)):
                return same
            if first.digest:
                return self.by_name(f"{name.repository}@{first.digest}", "missing")
        except SdockerError as error:
            cause = error.message
        nodes = f"{offer.node} than on {first.node[:80]}"
        self.store.peer.warn(f"{name.short} is another image on {nodes}, and that one can't be had: {cause}")
        return found


def _from_file(store: ImageStore, tag: str, path: str, dry_run: bool) -> Image:
    """For direct mode, where Docker has to have it."""

    def work() -> None:
        if not images.find(store.engine, tag):
            store.peer.progress(f"importing {path} on {os.uname().nodename}")
            loads.load(store, tag)

    if (stored := images.find(store.engine, tag)) is None and not dry_run:
        store.state.once(tag, work, lambda: store.peer.progress(""))
        if (stored := images.find(store.engine, tag)) is None:
            raise SdockerError(f"{path} was removed from the node just after it was imported", "try again")
    return stored.image if stored else Image(path, "")


def _needs_agreement(request: RunRequest, allocation: Allocation, image: Image) -> bool:
    """The ranks of one node share a look into its Docker anyway."""
    is_spread = request.task.variables.get("SLURM_STEP_NUM_NODES", "1") != "1"
    return bool(request.task.launch) and allocation.step.isdecimal() and (is_spread or bool(image.parts))


def obtain(store: ImageStore, request: RunRequest, allocation: Allocation) -> Image:
    """For a dry run, an image that is not there yet has no ID."""
    finder, text = Finder(store, pins=not request.dry_run), request.image
    if text == EMPTY_IMAGE:
        return images.empty(store.engine)
    if tag := store.file_tag(text):
        references.check_files_allowed(store.config)
        path, found = text.split(":", 2)[2], finder.in_stores(text, "never" if request.dry_run else "missing")
        image = found.image if found else None
        return replace(image or _from_file(store, tag, path, request.dry_run or bool(store.places)), name=path)
    name = None if references.is_id(text) else references.parse(text)
    if request.dry_run and request.pull != "never" and name:
        found = finder.present(text) or FoundImage()
    else:
        found = finder.by_name(text, request.pull)
    if (
        name
        and found.image
        and store.places
        and not request.dry_run
        and _needs_agreement(request, allocation, found.image)
    ):
        found = finder.agreed(name, found)
    return replace(found.image or Image("", ""), name=str(name or text))


def obtain_for_ranks(store: ImageStore, request: RunRequest, allocation: Allocation) -> Image:
    """Ranks that arrive together share one look-up."""
    if not request.task.launch or request.dry_run or request.pull == "always":
        return obtain(store, request, allocation)
    key = (store.uid, allocation.job, allocation.step, request.task.launch, request.image)
    launches = store.cache.launches
    for old, (due, _, _) in launches.copy().items():
        if due < time.monotonic():
            launches.pop(old, None)
    if shared := launches.get(key):
        _, image, evictions = shared
        store.hold(image.id)
        # The earlier ranks may have ended, and their holds with them.
        if image.parts or store.cache.evictions == evictions or images.find(store.engine, image.id):
            return image
    # The first few may each look, since waiting for one that pulls would hide its progress and failure.
    due, image = time.monotonic() + RANKS_SECONDS, obtain(store, request, allocation)
    launches[key] = due, image, store.cache.evictions
    return image
