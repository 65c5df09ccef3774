"""Volumes: directories in the user's store that containers mount by name. All of this works outside a job too."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..common.errors import NotFound
from ..common.filters import Filters, has_label, has_name, is_true, passes
from ..common.frozen import replace
from ..plan.mounts import check_volume_name
from ..wire import config
from ..wire.files import Unreadable
from ..wire.lasting import Kept, Volume
from ..wire.run import RunRequest
from . import lasting, places
from .index import Store, Stores

DATA = "_data"
# Docker's label for a volume that was given no name.
ANONYMOUS = "com.docker.volume.anonymous"
FILTERS = ("name", "label", "driver", "dangling")
PRUNE_FILTERS = ("label", "label!", "all")


def own_store() -> Store:
    return Stores(places.of_node(config.read())).own


def data_path(store: Store, name: str) -> str:
    check_volume_name(name)
    return f"{store.path}/volumes/{name}/{DATA}"


def located(request: RunRequest) -> RunRequest:
    """Gives each volume that the request names its path. The keeper makes those that are missing."""
    store = own_store()
    mounts = [*request.mounts]
    for index, mount in enumerate(mounts):
        if mount.volume and not mount.source:
            mounts[index] = replace(mount, source=data_path(store, mount.volume))
    return replace(request, mounts=tuple(mounts))


def provide(directory: str, labels: Mapping[str, str] = {}) -> None:
    if not lasting.exists(directory):
        lasting.create(directory, Volume(os.path.basename(directory), int(time.time()), {**labels}), [DATA])


def labels(directory: str) -> Mapping[str, str]:
    """Returns a volume's labels, or none if its record is damaged."""
    try:
        return lasting.read(Volume, directory, "").labels
    except Unreadable:
        return {}


def _directory(store: Store, name: str) -> str:
    if name.startswith(".") or not lasting.exists(directory := f"{store.path}/volumes/{name}") or "/" in name:
        raise NotFound(f"get {name[:200]}: no such volume", "`sdocker volume ls` lists yours")
    return directory


def _described(directory: str, volume: Volume) -> dict[str, Any]:
    return {
        "CreatedAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(volume.created)),
        "Driver": "local",
        "Labels": dict(sorted(volume.labels.items())) or None,
        "Mountpoint": f"{directory}/{DATA}",
        "Name": os.path.basename(directory),
        "Options": None,
        "Scope": "local",
    }


def inspect(store: Store, name: str) -> dict[str, Any]:
    """Returns the volume in the form of Docker's `volume inspect`."""
    directory = _directory(store, name)
    hint = f"that file has only its labels; the volume can still be mounted, and its files are in {directory}/{DATA}"
    return _described(directory, lasting.read(Volume, directory, hint))


def create(store: Store, name: str = "", labels: Mapping[str, str] = {}) -> dict[str, Any]:
    """Returns what `inspect` does. As in Docker, a volume that exists is left as it is."""
    if not name:
        name = os.urandom(32).hex()
        labels = {**labels, ANONYMOUS: ""}
    provide(os.path.dirname(data_path(store, name)), labels)
    return inspect(store, name)


def _users(store: Store, directory: str) -> list[str]:
    found = [*dict.fromkeys(map(str, lasting.users(directory)))]
    for other in lasting.directories(f"{store.path}/kept"):
        hint = "that container may need this volume; remove the container first"
        if os.path.basename(directory) in lasting.read(Kept, other, hint).volumes:
            found.append(f"the kept container {os.path.basename(other)}")
    return found


def _matches(store: Store, volume: Mapping[str, Any], filters: Filters) -> bool:
    def is_dangling(text: str) -> bool:
        is_unused = not _users(store, os.path.dirname(volume["Mountpoint"]))
        return is_true("dangling", text) == is_unused

    tests: dict[str, Callable[[str], bool]] = {
        "driver": lambda text: text == "local",
        "dangling": is_dangling,
        "name": lambda text: has_name(text, volume["Name"]),
    }
    return passes(filters, volume["Labels"] or {}, tests)


def listing(store: Store, filters: Filters) -> list[dict[str, Any]]:
    """Returns what `inspect` does for each, by name. One whose record is damaged is listed without labels."""
    found = []
    for directory in lasting.directories(f"{store.path}/volumes"):
        try:
            volume = _described(directory, lasting.read(Volume, directory, ""))
        except Unreadable:
            volume = _described(directory, Volume("", 0, {}))
        if _matches(store, volume, filters):
            found.append(volume)
    return found


def remove(store: Store, name: str) -> None:
    directory = _directory(store, name)
    users = _users(store, directory)
    if users or not lasting.set_aside(directory):
        by = ", ".join(users[:5]) or "a container that is just starting"
        raise lasting.InUse(f"remove {name}: volume is in use by {by}", "remove its containers, or end their jobs")
    lasting.empty_trash(f"{store.path}/volumes")


def _size(directory: str) -> int:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(directory) for name in names)
    return sum(os.path.getsize(path) for path in paths if os.path.isfile(path) and not os.path.islink(path))


def prune(store: Store, filters: Filters) -> tuple[list[str], int]:
    """Removes the unused volumes that were given no name, or with the filter `all` any. Returns names and bytes."""
    named_too = any(is_true("all", text) for text in filters.get("all", ()))
    removed = []
    freed = 0
    for volume in listing(store, {key: values for key, values in filters.items() if key != "all"}):
        directory = os.path.dirname(volume["Mountpoint"])
        if (named_too or has_label(volume["Labels"] or {}, ANONYMOUS)) and not _users(store, directory):
            size = _size(volume["Mountpoint"])
            if lasting.set_aside(directory):
                removed.append(volume["Name"])
                freed += size
    lasting.empty_trash(f"{store.path}/volumes")
    return removed, freed
