"""Has the node's Docker pull an image, once and for everyone."""

import contextlib
import os
import re
import time

from ..common.errors import SdockerError
from ..common.units import show_size
from ..plan import references
from ..plan.references import Reference
from ..runtime import images
from ..wire.values import Login
from . import space
from .store import Found, ImageStore

RETRY_SECONDS = (1, 3)


def _download(store: ImageStore, image: Reference, login: Login | None) -> None:
    layers: dict[str, tuple[int, int]] = {}
    told = time.monotonic()
    events = images.pull(store.engine, image, store.config.images.pull_stall_seconds, login)
    with store.cache.pulling(), contextlib.closing(events):
        for event in events:
            store.make_room()
            detail = event.get("progressDetail") or {}
            if event.get("status") == "Downloading":
                layers[event["id"]] = detail.get("current", 0), detail.get("total", 0)
            elif event.get("status") == "Download complete" and event["id"] in layers:
                layers[event["id"]] = (max(layers[event["id"]]),) * 2
            line = ""
            if layers and time.monotonic() > told + 2:
                done, total = map(sum, zip(*layers.values(), strict=True))
                line = f"{image}: {show_size(done)} of {show_size(total)}{', unpacking' * (done == total)}"
                told = time.monotonic()
            store.peer.progress(line)


def is_admins(store: ImageStore, found: Found | None, image: Reference) -> bool:
    return found is not None and image.short not in (store.cache.names(found.stored.image.id) or ())


def _attempt(store: ImageStore, image: Reference, login: Login | None) -> None:
    if image.digest:
        # Docker doesn't ask the registry about a manifest that it has, whoever's login brought that.
        images.digest_in_registry(store.engine, image, store.config.images.pull_stall_seconds, login)
    was_admins = is_admins(store, store.public(image), image)
    try:
        _download(store, image, login)
    finally:
        # Also if we gave up just as Docker had finished.
        if not was_admins and (stored := images.find(store.engine, str(image))):
            store.hold(stored.image.id)
            store.cache.note(stored.image.id, image.short)


def _with_retries(store: ImageStore, image: Reference, login: Login | None) -> None:
    store.make_room()
    store.peer.progress(f"pulling {image} on {os.uname().nodename}")
    for pause in (*RETRY_SECONDS, None):
        try:
            _attempt(store, image, login)
            store.peer.progress(f"pulled {image}")
            return
        except images.PullFailed as error:
            if pause is None or not re.search(r"toomanyrequests|\b429\b", error.message):
                where = f" (in {space.tightest(store.engine)[1]})" if "no space left" in error.message else ""
                raise references.pull_failure(image, error.message[:350] + where) from None
            store.peer.progress(f"the registry is busy; trying again in {pause} s")
            time.sleep(pause)


def pull(store: ImageStore, image: Reference, always: bool) -> Found:
    """Only direct mode has a login, since there Docker is the user's own."""
    login, notes = store.peer.login(image.registry), [f"waiting for another task's pull of {image}"]

    def work() -> None:
        if always or not store.public(image):
            _with_retries(store, image, login)

    store.state.once(str(image), work, lambda: store.peer.progress(notes.pop() if notes else ""))
    if found := store.take(lambda: store.public(image)):
        return found
    raise SdockerError(f"{image} was removed just after it was pulled", "try again")
