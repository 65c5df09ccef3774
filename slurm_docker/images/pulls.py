"""Pulls an image once per node, with progress. What is pulled with a user's login is that user's alone."""

import contextlib
import os
import re
import time
from collections.abc import Callable

from ..common.errors import SdockerError
from ..common.files import write_file
from ..common.frozen import replace
from ..common.units import show_size
from ..plan.references import Reference
from ..runtime import images
from ..wire.values import Login
from . import space
from .store import Found, ImageStore

RETRY_SECONDS = (1, 3)
HINTS = {
    r"toomanyrequests|\b429\b": "the registry limits pulls; try `sdocker login`, or ask the admins for a mirror",
    r"no space left": "tell the admins, who can remove unused images",
    r"denied|unauthorized|authentication|no basic auth": "check the name; a private image needs `sdocker login`",
    r"not found|manifest unknown": "check the name and the tag",
    r"": "check the name, and that this node can reach the registry",
}


def _download(store: ImageStore, image: Reference, login: Login | None, label: Reference) -> None:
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
                line = f"{label}: {show_size(done)} of {show_size(total)}{', unpacking' * (done == total)}"
                told = time.monotonic()
            store.peer.progress(line)


def _is_admins(store: ImageStore, found: Found | None, image: Reference) -> bool:
    return found is not None and image.short not in (store.cache.names(found.stored.image.id) or ())


def _for_everyone(store: ImageStore, image: Reference, login: Login | None) -> None:
    if image.digest:
        # Docker doesn't ask the registry about a manifest that it has, whoever's login brought that.
        images.digest_in_registry(store.engine, image, store.config.images.pull_stall_seconds, login)
    is_admins = _is_admins(store, store.public(image), image)
    try:
        _download(store, image, login, image)
    finally:
        # Also if we gave up just as Docker had finished.
        if not is_admins and (stored := images.find(store.engine, str(image))):
            store.hold(stored.image.id)
            store.cache.note(stored.image.id, image.short)
    if image.digest:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(store.secret_mark(image))


def _for_one_user(store: ImageStore, image: Reference, login: Login) -> None:
    """By digest, since a pull by tag would give every user that tag."""
    digest = images.digest_in_registry(store.engine, image, store.config.images.pull_stall_seconds, login)
    exact = replace(image, tag="", digest=digest)
    with store.state.alone(digest, lambda: store.peer.progress("")):
        if found := store.public(exact):
            store.name(found.stored.image.id, image)
            return
        write_file(store.secret_mark(exact), b"", 0o600)
        try:
            _download(store, exact, login, image)
        finally:
            if stored := images.find(store.engine, str(exact)):
                store.hold(stored.image.id)
                store.name(stored.image.id, image)
                store.cache.note(stored.image.id)
                # With such a tag it is public by now, and the containerd store would remove that too.
                if not any(tag.rpartition(":")[0] == image.short_repository for tag in stored.tags):
                    images.remove(store.engine, str(exact))
            os.unlink(store.secret_mark(exact))


def _with_retries(store: ImageStore, image: Reference, attempt: Callable[[], None]) -> None:
    store.make_room()
    store.peer.progress(f"pulling {image} on {os.uname().nodename}")
    for pause in (*RETRY_SECONDS, None):
        try:
            attempt()
            store.peer.progress(f"pulled {image}")
            return
        except images.PullFailed as error:
            pattern, hint = next(entry for entry in HINTS.items() if re.search(entry[0], error.message, re.IGNORECASE))
            if pause is None or "429" not in pattern:
                where = f" (in {space.tightest(store.engine)[1]})" if "space" in pattern else ""
                raise SdockerError(f"can't pull {image}: {error.message[:400]}{where}", hint) from None
            store.peer.progress(f"the registry is busy; trying again in {pause} s")
            time.sleep(pause)


def _put_by_hand(store: ImageStore, image: Reference) -> Found | None:
    known = store.public(image)
    if known and not image.digest and _is_admins(store, known, image) and not known.stored.came_from(image):
        return known
    return None


def _pull_once(store: ImageStore, image: Reference, always: bool, login: Login | None, private: Login | None) -> None:
    def attempt() -> None:
        if private:
            _for_one_user(store, image, private)
        else:
            _for_everyone(store, image, login)

    def work() -> None:
        if always or not (store.own(image) or store.public(image)):
            _with_retries(store, image, attempt)

    notes = [f"waiting for another task's pull of {image}"]
    key = f"{store.uid if private else ''}:{image}"
    store.state.once(key, work, lambda: store.peer.progress(notes.pop() if notes else ""))


def pull(store: ImageStore, image: Reference, always: bool) -> Found:
    login = store.peer.login(image.registry)
    # In direct mode Docker is the user's own.
    is_daemon = os.geteuid() == 0
    private = login if is_daemon else None
    if is_daemon and not private and (known := _put_by_hand(store, image)):
        # Anyone could register this name, and so replace the image for every user of the node.
        store.peer.progress(f"warning: {image.short} was put on this node by hand, so it is not pulled")
        return store.own(image) or known
    _pull_once(store, image, always, login, private)
    if always and not private and (own := store.own(image)):
        # As in Docker, the name now means what the registry has.
        images.remove(store.engine, own.tag, force=True)
    if found := store.take(lambda: store.own(image) or store.public(image)):
        return found
    raise SdockerError(f"{image} was removed just after it was pulled", "try again")
