"""A user's own defaults: one TOML file, which has a few of the policy's keys."""

import os
import re

from ..common import names
from ..common.errors import SdockerError
from ..common.frozen import dataclass, field, replace
from . import config, schema

PATH = "~/.config/sdocker/config.toml"


@dataclass(frozen=True)
class OwnStores:
    user: str = ""


@dataclass(frozen=True)
class OwnMounts:
    # A source that is no path names a volume.
    site: tuple[config.SiteMount, ...] = ()


@dataclass(frozen=True)
class UserConfig:
    version: int = 1
    stores: OwnStores = OwnStores()
    mounts: OwnMounts = OwnMounts()
    environment: dict[str, str] = field(default_factory=dict)


def path() -> str:
    return os.environ.get("SDOCKER_CONFIG") or os.path.expanduser(PATH)


def _absolute(key: str, text: str) -> str:
    """Returns the path with the user's name, uid and home put in."""
    if unknown := re.search(r"\$[{\w][^/]*|\{(?!(user|uid|home)\})[^/]*", text):
        raise SdockerError(f"{key}: {unknown[0]} is unknown", "use {user}, {uid} or {home}")
    text = re.sub(r"^~(?=/|$)", "{home}", text)
    if not text.startswith(("/", "{home}")):
        raise SdockerError(f"{key}: {text!r} is not an absolute path", "start it with / or ~/")
    if "{user}" in text:
        text = text.replace("{user}", names.user(os.getuid())[0])
    return text.replace("{uid}", str(os.getuid())).replace("{home}", os.path.expanduser("~"))


def _completed(mount: config.SiteMount) -> config.SiteMount:
    is_volume = mount.target and re.fullmatch(r"\w[\w.-]*", mount.source)
    source = mount.source if is_volume else _absolute("mounts.site", mount.source)
    return replace(mount, source=source, target=_absolute("mounts.site", mount.target or mount.source))


def _of_table(table: dict[str, object]) -> UserConfig:
    given = schema.load_strictly(UserConfig, table)
    config.check_variables(given.environment)
    store = _absolute("stores.user", given.stores.user) if given.stores.user else ""
    return replace(given, stores=OwnStores(store), mounts=OwnMounts(tuple(map(_completed, given.mounts.site))))


def read() -> UserConfig:
    """Returns no defaults if there is no file, or if the node can't reach the user's home."""
    where = path()
    if not os.environ.get("SDOCKER_CONFIG") and not os.path.lexists(where):
        return UserConfig()
    try:
        with open(where, "rb") as file:
            return config.parse_with(_of_table, file.read())
    except OSError as error:
        raise SdockerError(f"can't read {where}: {error.strerror}", "mend or remove it") from None
    except SdockerError as error:
        raise SdockerError(f"{where}: {error.message}", error.hint or "correct it") from None
