"""Gets the image that a request names: from the node, a registry, or the user's file."""

import os
import time

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan import references
from ..plan.model import EMPTY_IMAGE
from ..runtime import images
from ..runtime.images import Stored
from ..wire.run import RunRequest
from ..wire.values import Allocation, Image
from . import loads, pulls
from .store import ImageStore

RANKS_SECONDS = 2


def by_name(store: ImageStore, text: str, pull: str) -> Stored:
    # An image that the pull may replace must be free to make room for it.
    is_replaced = pull == "always" and not references.is_id(text)
    found = store.find(text) if is_replaced else store.take(lambda: store.find(text))
    if references.is_id(text):
        if found:
            return found.stored
        raise SdockerError(
            f"no image that you may run has the ID {text} on this node", "IDs differ between nodes; use a name"
        )
    if found is None and pull == "never":
        raise SdockerError(f"the image {text} is not on this node", "leave out --pull never")
    if found is None or pull == "always":
        found = pulls.pull(store, references.parse(text), pull == "always")
    return found.stored


def _from_file(store: ImageStore, tag: str, path: str, dry_run: bool) -> Image:
    references.check_files_allowed(store.config)

    def work() -> None:
        if not images.find(store.engine, tag):
            store.peer.progress(f"importing {path} on {os.uname().nodename}")
            loads.load(store, tag)

    def take() -> Stored | None:
        return store.take(lambda: images.find(store.engine, tag))

    if (stored := take()) is None and not dry_run:
        store.state.once(tag, work, lambda: store.peer.progress(""))
        stored = take()
    if stored is None and not dry_run:
        raise SdockerError(f"{path} was removed from the node just after it was imported", "try again")
    return replace(stored.image, name=path) if stored else Image(path, "")


def import_if_file(store: ImageStore, text: str) -> None:
    """For the commands that need an image in Docker, as `run` does not for a squashfs file."""
    if tag := store.file_tag(text):
        _from_file(store, tag, text.split(":", 2)[2], dry_run=False)


def obtain(store: ImageStore, request: RunRequest) -> Image:
    """For a dry run, an image that is not there yet has no ID."""
    if request.image == EMPTY_IMAGE:
        image = images.empty(store.engine)
    elif tag := store.file_tag(request.image):
        image = _from_file(store, tag, request.image.split(":", 2)[2], request.dry_run)
    else:
        is_id = references.is_id(request.image)
        name = request.image if is_id else str(references.parse(request.image))
        if request.dry_run and request.pull != "never" and not is_id:
            found = store.find(request.image)
            return replace(found.stored.image, name=name) if found else Image(name, "")
        image = replace(by_name(store, request.image, request.pull).image, name=name)
    store.hold(image.id)
    return image


def obtain_for_ranks(store: ImageStore, request: RunRequest, allocation: Allocation) -> Image:
    """Ranks that arrive together share one look-up, and so one version of the image."""
    if not request.task.launch or request.dry_run or request.pull == "always":
        return obtain(store, request)
    key, launches = (
        (store.uid, allocation.job, allocation.step, request.task.launch, request.image),
        store.cache.launches,
    )
    for old, (due, _, _) in launches.copy().items():
        if due < time.monotonic():
            launches.pop(old, None)
    if shared := launches.get(key):
        _, image, evictions = shared
        store.hold(image.id)
        # The earlier ranks may have ended, and their holds with them.
        if store.cache.evictions == evictions or images.find(store.engine, image.id):
            return image
    # The first few may each look, since waiting for one that pulls would hide its progress and failure.
    due, image = time.monotonic() + RANKS_SECONDS, obtain(store, request)
    launches[key] = due, image, store.cache.evictions
    return image
