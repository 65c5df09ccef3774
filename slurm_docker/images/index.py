"""Reads a store. A task's start comes this way, so it imports little."""

import json
import os
import pwd
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import architecture
from ..plan import settings
from ..plan.references import is_id
from ..wire import schema
from ..wire.store import LAYER, Entry, Name, Places
from ..wire.values import Image

T = TypeVar("T")
BUILD_CACHE = "build-cache"


def listed(directory: str) -> list[str]:
    """Leaves out the names under which NFS keeps a removed file while it is open."""
    try:
        return [name for name in os.listdir(directory) if not name.startswith(".nfs")]
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_whole(path: str) -> bool:
    """Whether a squashfs file exists, and is as long as its superblock says. Scratch file systems purge files."""
    try:
        with open(path, "rb", buffering=0) as file:
            superblock, size = file.read(48), os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return False
    return size >= 48 and superblock.startswith(b"hsqs") and int.from_bytes(superblock[40:], "little") <= size


def _file_name(name: str) -> str:
    if len(name) > 200 or "+" in name or not name.isascii():
        import hashlib

        return hashlib.sha256(os.fsencode(name)).hexdigest()
    return name.replace("/", "+")


def _architecture_of(entry: Entry) -> str:
    return str(json.loads(entry.config).get("architecture") or architecture())


class Store:
    def __init__(self, path: str) -> None:
        self.path = path

    def entry_path(self, image_id: str) -> str:
        return f"{self.path}/images/{image_id[-64:]}"

    def layer_path(self, key: str) -> str:
        return f"{self.path}/layers/{key}.sqsh"

    def _read(self, make: Callable[[dict[str, Any]], T], path: str) -> T | None:
        try:
            with open(path, "rb", buffering=0) as file:
                table = json.loads(file.read())
            if table["version"] > Entry.version:
                hint = "use the sdocker that wrote it, or name another store with SDOCKER_STORE"
                raise SdockerError(f"{path} has version {table['version']}, from a later release of sdocker", hint)
            return make(table)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            # As a native task can do without its home, a task can do without the store in it.
            if os.access(self.path, os.X_OK):
                raise
            return None
        except (ValueError, KeyError, TypeError):
            raise SdockerError(f"{path} is damaged", "remove that file, and make the image again") from None

    def _name_of(self, table: dict[str, Any]) -> Name:
        if table["version"] == 1:
            entry = self.entry(table["id"])
            table["architecture"] = _architecture_of(entry) if entry else architecture()
        # A listing reads thousands of these, so their types are not checked.
        return Name(**{key: table[key] for key in Name.__annotations__})

    def _locate(self, name: str) -> tuple[str, Name | None]:
        """Returns the file that has this name for this node's architecture, or that would have it."""
        plain = f"{self.path}/names/{_file_name(name)}"
        usual = f"{plain}={architecture()}"
        for path in (usual, plain):
            record = self._read(self._name_of, path)
            if record and record.architecture == architecture():
                return path, record
        return usual, None

    def name_path(self, name: str) -> str:
        return self._locate(name)[0]

    def name(self, name: str) -> Name | None:
        return self._locate(name)[1]

    def all_names(self, start: str = "") -> list[Name]:
        """Returns the names of every architecture. `start` spares reading the files of names that begin otherwise."""
        start = start.replace("/", "+")
        files = (each for each in listed(f"{self.path}/names") if each.startswith(start) or is_id(each[:64]))
        return [*filter(None, (self._read(self._name_of, f"{self.path}/names/{each}") for each in files))]

    def names(self, start: str = "") -> list[Name]:
        """Returns the names of the images that this node can run."""
        return [name for name in self.all_names(start) if name.architecture == architecture()]

    def names_by_digest(self, text: str) -> list[Name]:
        """Returns the names that REPOSITORY@DIGEST stands for: itself, and the tags pulled or pushed as that."""
        repository, _, digest = text.partition("@")
        tag = re.compile(rf"{re.escape(repository)}:[^/]+")
        found = self.names(repository)
        return [name for name in found if name.name == text or (name.digest == digest and tag.fullmatch(name.name))]

    def entry(self, image_id: str) -> Entry | None:
        return self.set_aside(image_id, "")

    def set_aside(self, image_id: str, ending: str) -> Entry | None:
        return self._read(lambda table: schema.load(Entry, table), self.entry_path(image_id) + ending)

    def _by_id(self, text: str) -> "Stored | None":
        known = listed(f"{self.path}/images") if os.access(self.path, os.X_OK) else []
        image_id = next((each for each in known if each.startswith(text.removeprefix("sha256:"))), "")
        entry = self.entry(image_id) if image_id else None
        return Stored(self, entry) if entry and _architecture_of(entry) == architecture() else None

    def find(self, text: str) -> "Stored | None":
        """Finds an image by its whole name, by a digest, or by the start of its ID."""
        if is_id(text):
            return self._by_id(text)
        name = self.name(text)
        if name is None and "@sha256:" in text and os.access(self.path, os.X_OK):
            name = next(iter(self.names_by_digest(text)), None)
        entry = self.entry(name.id) if name else None
        return Stored(self, entry, name) if entry else None


class Stored(NamedTuple):
    store: Store
    entry: Entry
    # The one that it was found by.
    name: Name | None = None

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.entry.config))

    def paths(self) -> list[str]:
        """Returns the paths of its files, the lowest first."""
        return [self.store.layer_path(file.key) for file in self.entry.files]

    def is_whole(self) -> bool:
        return all(map(is_whole, self.paths()))

    def check_whole(self) -> None:
        for path in self.paths():
            if not is_whole(path):
                label = self.name.name if self.name else self.entry.id[7:19]
                cause = f"a file of {label} is missing or cut short: {path}"
                raise SdockerError(cause, "its file system may have purged it; pull, load or build the image again")

    def is_unverified(self) -> bool:
        return self.entry.is_unverified or self.entry.version == 1

    def needs_migration(self) -> bool:
        """Version 1's lowest file has no whiteouts, so an image of one file is fine as it is."""
        return self.entry.version == 1 and len(self.entry.files) > 1

    def digest(self) -> str:
        """Returns the manifest's digest if the image was pulled, or its archive's version if it was made of one."""
        return self.name.digest if self.name else ""

    def layers(self) -> tuple[str, ...]:
        return tuple(self.config()["rootfs"]["diff_ids"] or ())

    def image(self, name: str) -> Image:
        """Returns the image as the planner takes it."""
        image = settings.of_config(name, self.entry.id, self.config().get("config") or {})
        return replace(image, parts=tuple(LAYER + path for path in reversed(self.paths())))


class Stores:
    """The stores that one user can read on one node."""

    def __init__(self, places: Places) -> None:
        self.places = places
        named = os.environ.get("SDOCKER_STORE")
        if not named:
            home = os.path.expanduser("~")
            named = (places.template or "{home}/.local/share/sdocker/images").replace("{uid}", str(os.getuid()))
            named = named.replace("{user}", pwd.getpwuid(os.getuid()).pw_name) if "{user}" in named else named
            named = named.replace("{home}", home)
        self.own = Store(os.path.abspath(named))
        self.cache = Store(places.cache) if places.cache else None
        self.writable = [self.own, *filter(None, [self.cache])]
        site = [Store(path) for path in places.site_stores if path != self.own.path]
        # In the order in which a name is looked up.
        self.all = [self.own, *site, *self.writable[1:]]

    def find(self, text: str) -> Stored | None:
        return next(filter(None, (store.find(text) for store in self.all)), None)
