"""Gets the image that a request names: from the node, a registry, or the user's file."""

import os
import threading
import time
from typing import Any

from ...engine import images
from ...engine.images import Stored
from ...errors import SdockerError
from ...frozen import replace
from ...model import EMPTY_IMAGE, Allocation, Image, Request
from ...plan import references
from . import loads, pulls
from .shelf import Shelf

RANKS_SECONDS = 2


def by_name(shelf: Shelf, text: str, pull: str) -> Stored:
    # An image that the pull may replace must be free to make room for it.
    is_replaced = pull == "always" and not references.is_id(text)
    found = shelf.find(text) if is_replaced else shelf.take(lambda: shelf.find(text))
    if references.is_id(text):
        if found:
            return found.stored
        raise SdockerError(
            f"no image that you may run has the ID {text} on this node", "IDs differ between nodes; use a name"
        )
    if found is None and pull == "never":
        raise SdockerError(f"the image {text} is not on this node", "leave out --pull never")
    if found is None or pull == "always":
        found = pulls.pull(shelf, references.parse(text), pull == "always")
    return found.stored


def _from_file(shelf: Shelf, tag: str, path: str, dry_run: bool) -> Image:
    references.check_files_allowed(shelf.config)

    def work() -> None:
        if not images.find(shelf.engine, tag):
            shelf.peer.progress(f"importing {path} on {os.uname().nodename}")
            loads.load(shelf, tag)

    def take() -> Stored | None:
        return shelf.take(lambda: images.find(shelf.engine, tag))

    if (stored := take()) is None and not dry_run:
        shelf.store.once(tag, work, lambda: shelf.peer.progress(""))
        stored = take()
    if stored is None and not dry_run:
        raise SdockerError(f"{path} was removed from the node just after it was imported", "try again")
    return replace(stored.image, name=path) if stored else Image(path, "")


def obtain(shelf: Shelf, request: Request) -> Image:
    """For a dry run, an image that is not there yet has no ID."""
    if request.image == EMPTY_IMAGE:
        image = images.empty(shelf.engine)
    elif tag := shelf.file_tag(request.image):
        image = _from_file(shelf, tag, request.image.split(":", 2)[2], request.dry_run)
    else:
        is_id = references.is_id(request.image)
        name = request.image if is_id else str(references.parse(request.image))
        if request.dry_run and request.pull != "never" and not is_id:
            found = shelf.find(request.image)
            return replace(found.stored.image, name=name) if found else Image(name, "")
        image = replace(by_name(shelf, request.image, request.pull).image, name=name)
    shelf.hold(image.id)
    return image


_launches: dict[object, list[Any]] = {}
_lock = threading.Lock()


def obtain_for_ranks(shelf: Shelf, request: Request, allocation: Allocation) -> Image:
    """Ranks that arrive together share one look-up, and so one version of the image."""
    if not request.task.launch or request.dry_run or request.pull == "always":
        return obtain(shelf, request)
    key, now = (shelf.uid, allocation.job, allocation.step, request.task.launch, request.image), time.monotonic()
    with _lock:
        for old in [each for each, (due, _) in _launches.items() if due < now]:
            del _launches[old]
        entry = _launches.setdefault(key, [now + RANKS_SECONDS, None])
    image: Image
    if entry[1]:
        image, evictions = entry[1]
        shelf.hold(image.id)
        # The earlier ranks may have ended, and their holds with them.
        if shelf.ledger.evictions == evictions or images.find(shelf.engine, image.id):
            return image
    # The first few may each look, since waiting for one that pulls would hide its progress and failure.
    image = obtain(shelf, request)
    entry[1] = image, shelf.ledger.evictions
    return image
