"""Reads a store. A task's start comes this way, so it imports little."""

import json
import os
import pwd
from typing import Any, NamedTuple, TypeVar

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan import settings
from ..wire import schema
from ..wire.store import LAYER, Entry, FoundImage, Name, Places

T = TypeVar("T")
BUILD_CACHE = "build-cache"


def listed(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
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


def _is_id(text: str) -> bool:
    digits = text.removeprefix("sha256:")
    return 12 <= len(digits) <= 64 and not digits.strip("0123456789abcdef")


class Store:
    def __init__(self, path: str) -> None:
        self.path = path

    def name_path(self, name: str) -> str:
        if len(name) > 200 or "+" in name or not name.isascii():
            import hashlib

            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        return f"{self.path}/names/{name.replace('/', '+')}"

    def entry_path(self, image_id: str) -> str:
        return f"{self.path}/images/{image_id[-64:]}"

    def layer_path(self, key: str) -> str:
        return f"{self.path}/layers/{key}.sqsh"

    def _read(self, kind: type[T], path: str) -> T | None:
        try:
            with open(path, "rb", buffering=0) as file:
                table = json.loads(file.read())
            if table["version"] != vars(kind)["version"]:
                hint = "use the sdocker that wrote it, or name another store with SDOCKER_STORE"
                raise SdockerError(f"{path} has version {table['version']}, from a later release of sdocker", hint)
            # A listing reads thousands of these.
            return (
                kind(**{key: table[key] for key in kind.__annotations__}) if kind is Name else schema.load(kind, table)
            )
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            # As a native task can do without its home, a task can do without the store in it.
            if os.access(self.path, os.X_OK):
                raise
            return None
        except (ValueError, KeyError, TypeError):
            raise SdockerError(f"{path} is damaged", "remove that file, and make the image again") from None

    def name(self, name: str) -> Name | None:
        return self._read(Name, self.name_path(name))

    def names(self) -> list[Name]:
        found = (self._read(Name, f"{self.path}/names/{each}") for each in listed(f"{self.path}/names"))
        return [*filter(None, found)]

    def entry(self, image_id: str) -> Entry | None:
        return self._read(Entry, self.entry_path(image_id))

    def set_aside(self, image_id: str, ending: str) -> Entry | None:
        return self._read(Entry, self.entry_path(image_id) + ending)

    def find(self, text: str) -> "Stored | None":
        """By its whole name, or by the start of its ID."""
        if _is_id(text):
            known = listed(f"{self.path}/images") if os.access(self.path, os.X_OK) else []
            name, image_id = None, next((each for each in known if each.startswith(text.rpartition(":")[2])), "")
        else:
            image_id = name.id if (name := self.name(text)) else ""
        entry = self.entry(image_id) if image_id else None
        return Stored(self, entry, name) if entry else None


class Stored(NamedTuple):
    store: Store
    entry: Entry
    # The one that it was found by.
    name: Name | None = None

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.entry.config))

    def paths(self) -> list[str]:
        """The lowest first."""
        return [self.store.layer_path(file.key) for file in self.entry.files]

    def is_whole(self) -> bool:
        return all(map(is_whole, self.paths()))

    def found(self, name: str) -> FoundImage:
        config = self.config()
        image = settings.of_config(name, self.entry.id, config.get("config") or {})
        parts = tuple(LAYER + path for path in reversed(self.paths()))
        layers = tuple(config["rootfs"]["diff_ids"] or ())
        return FoundImage(replace(image, parts=parts), self.name.digest if self.name else "", layers)


class Stores:
    """Those of one user on one node."""

    def __init__(self, places: Places) -> None:
        self.places = places
        named = os.environ.get("SDOCKER_STORE")
        self.is_named = bool(named or places.template)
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
