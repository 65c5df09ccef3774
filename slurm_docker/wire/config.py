"""The site's policy: one TOML file. conf/config.toml describes every key."""

import functools
import os
import re
from collections.abc import Callable
from typing import Literal, TypeVar

from ..common.errors import SdockerError
from ..common.frozen import dataclass, field, replace
from ..common.units import parse_size
from . import schema

T = TypeVar("T")
PATH = "/etc/sdocker/config.toml"
NETWORKS = ("host", "none", "bridge")
# Earlier releases' keys that have lost their meaning. A file may still have them.
RETIRED = {
    "docker": ("spare_containers", "spare_sandboxes"),
    "engine": ("directory",),
    "images": ("build", "evict_below"),
    "registries": ("shared",),
    "stores": ("cache_per_user",),
}


@dataclass(frozen=True)
class Docker:
    socket: str = "/var/run/docker.sock"
    runtime: str = "runc"
    timeout_seconds: int = 120


@dataclass(frozen=True)
class Tasks:
    delegate: bool = True


@dataclass(frozen=True)
class Registries:
    allow: tuple[str, ...] = ("*",)
    deny: tuple[str, ...] = ()


@dataclass(frozen=True)
class Images:
    allow: tuple[str, ...] = ("*",)
    deny: tuple[str, ...] = ()
    min_free_space: str = "2g"
    pull_stall_seconds: int = 120
    from_files: Literal["auto", "allow", "deny"] = "auto"
    work_directory: str = ""


@dataclass(frozen=True)
class Stores:
    user: str = ""
    site: tuple[str, ...] = ()
    cache_directory: str = "/var/cache/sdocker"
    max_image_size: str = "200g"
    max_image_files: int = 5000000


@dataclass(frozen=True)
class JobEngine:
    use: Literal["auto", "allow", "deny"] = "auto"
    subnet: str = "198.18.0.0/15"


@dataclass(frozen=True)
class SiteMount:
    source: str
    target: str = ""
    read_only: bool = False


@dataclass(frozen=True)
class Mounts:
    roots: tuple[str, ...] = ("/",)
    site: tuple[SiteMount, ...] = ()


@dataclass(frozen=True)
class Networks:
    allow: tuple[str, ...] = NETWORKS
    publish: bool = True
    low_ports: bool = False


@dataclass(frozen=True)
class Privileges:
    flags: Literal["warn", "refuse"] = "warn"
    filter: Literal["none", "docker"] = "none"


@dataclass(frozen=True)
class Ranges:
    pool_start: int = 0
    pool_first_uid: int = 1000
    pool_users: int = 30000
    pool_block: int = 65536

    @property
    def pool(self) -> range:
        size = self.pool_users * self.pool_block if self.pool_start else 0
        return range(self.pool_start, self.pool_start + size)


@dataclass(frozen=True)
class Limits:
    containers_per_user: int = 4096
    connections_per_user: int = 512
    requests_per_second: int = 200


@dataclass(frozen=True)
class Gpus:
    route: Literal["auto", "cdi", "hook", "binds"] = "auto"
    nvml_timeout_seconds: int = 30


@dataclass(frozen=True)
class Devices:
    files: tuple[str, ...] = ()
    cdi_kinds: tuple[str, ...] = ()


@dataclass(frozen=True)
class Audit:
    file: str = "/var/log/sdocker/audit.log"


@dataclass(frozen=True)
class Config:
    version: int = 1
    docker: Docker = Docker()
    tasks: Tasks = Tasks()
    registries: Registries = Registries()
    images: Images = Images()
    stores: Stores = Stores()
    engine: JobEngine = JobEngine()
    mounts: Mounts = Mounts()
    environment: dict[str, str] = field(default_factory=dict)
    networks: Networks = Networks()
    privileges: Privileges = Privileges()
    ranges: Ranges = Ranges()
    limits: Limits = Limits()
    gpus: Gpus = Gpus()
    devices: Devices = Devices()
    audit: Audit = Audit()


@functools.lru_cache(maxsize=1)
def parse(data: bytes) -> Config:
    return parse_with(_of_table, data)


def parse_with(make: Callable[[dict[str, object]], T], data: bytes) -> T:
    """`make` gets the table of a TOML file of version 1."""
    try:
        return make(_table(data))
    except (ValueError, RecursionError):
        # Python refuses to read or print a number of thousands of digits.
        raise SdockerError("a number is too long, or a list is nested too deeply", "correct that value") from None


def _table(data: bytes) -> dict[str, object]:
    import tomli

    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        table = tomli.loads(text)
    except UnicodeDecodeError as error:
        raise SdockerError(f"byte {error.start} is not UTF-8", "save the file as UTF-8") from None
    except tomli.TOMLDecodeError as error:
        hint = 'strings need quotes, and lists look like ["a", "b"]'
        if "twice" in str(error) or "overwrite" in str(error):
            hint = "a section or key may stand only once; put the setting under the heading that is there already"
        if hidden := re.search(r"\r(?!\n)|[\u00a0\u200b]", text):
            hint = f"the file has the invisible character {hidden[0]!r}; save it with plain spaces and line ends"
        raise SdockerError(f"not valid TOML: {error}", hint) from None
    if table.get("version", 1) != 1:
        raise SdockerError(f"version = {table['version']!r} is unknown to this sdocker", "use version = 1")
    return table


def _of_table(table: dict[str, object]) -> Config:
    config = _with_known_networks(schema.load_strictly(Config, _without_retired(table)))
    _check_numbers(config)
    _check_pool(config.ranges)
    _check_paths(config)
    _check_names(config)
    _check_subnet(config.engine.subnet)
    return config


def _without_retired(table: dict[str, object]) -> dict[str, object]:
    for name, keys in RETIRED.items():
        if isinstance(section := table.get(name), dict):
            table[name] = {key: value for key, value in section.items() if key not in keys}
    return table


def _with_known_networks(config: Config) -> Config:
    """A list that names a network of the site's Docker allows the bridge in its place."""
    allowed = dict.fromkeys(name if name in NETWORKS else "bridge" for name in config.networks.allow)
    return replace(config, networks=replace(config.networks, allow=tuple(allowed)))


def _check_numbers(config: Config) -> None:
    parse_size(config.images.min_free_space, "images.min_free_space")
    parse_size(config.stores.max_image_size, "stores.max_image_size")
    for section in ("docker", "images", "limits", "gpus"):
        for key, value in vars(getattr(config, section)).items():
            if type(value) is int and not 1 <= value <= 1_000_000:
                raise SdockerError(f"{section}.{key} must be between 1 and 1000000, not {value}")


def _check_pool(ranges: Ranges) -> None:
    for key, value in vars(ranges).items():
        if value < (key != "pool_start"):
            raise SdockerError(f"ranges.{key} can't be {value}", "give a positive number")
    pool = ranges.pool
    last_uid = ranges.pool_first_uid + ranges.pool_users - 1
    if pool and (pool.start < 65536 or (pool.start <= last_uid and ranges.pool_first_uid < pool.stop)):
        raise SdockerError(
            f"ranges.pool_start = {pool.start} would hand out the ids of real users",
            f"choose ids from 65536 on that no user or group has, apart from {ranges.pool_first_uid} to {last_uid}",
        )
    if pool.stop >= 2**32:
        raise SdockerError(
            f"ranges: the pool would end at {pool.stop}, and Linux has {2**32 - 1} ids",
            "lower pool_start, pool_users or pool_block",
        )


def _check_paths(config: Config) -> None:
    paths = {
        "docker.socket": [config.docker.socket],
        "audit.file": [config.audit.file],
        "images.work_directory": [config.images.work_directory or "/"],
        "stores.user": [config.stores.user.replace("{home}", "/") or "/"],
        "stores.site": config.stores.site,
        "stores.cache_directory": [config.stores.cache_directory],
        "mounts.roots": config.mounts.roots,
        "mounts.site": [path for mount in config.mounts.site for path in (mount.source, mount.target or "/")],
    }
    for key, values in paths.items():
        for path in values:
            if not path.startswith("/"):
                raise SdockerError(f"{key}: {path!r} is not an absolute path", "start it with /")
    for path in config.devices.files:
        if not path.startswith("/dev/"):
            raise SdockerError(f"devices.files: {path!r} is not in /dev", 'write "/dev/fuse", or "/dev/video*"')


def _check_subnet(text: str) -> None:
    import ipaddress

    try:
        if ipaddress.IPv4Network(text).prefixlen > 18:
            raise ValueError("it is smaller than a /18")
    except ValueError as error:
        raise SdockerError(f"engine.subnet: {error}", "write an IPv4 network that the site doesn't use") from None


def _check_names(config: Config) -> None:
    if unknown := re.search(r"\{(?!(user|uid|home)\})[^/]*", config.stores.user):
        raise SdockerError(f"stores.user: {unknown[0]} is unknown", "use {user}, {uid} or {home}")
    for kind in config.devices.cdi_kinds:
        if kind.count("/") != 1 or "=" in kind or kind == "nvidia.com/gpu":
            raise SdockerError(f"devices.cdi_kinds: {kind!r} can't be one", "write VENDOR/CLASS; GPUs come anyway")
    check_variables(config.environment)


def check_variables(environment: dict[str, str]) -> None:
    for name in environment:
        if not name or "=" in name:
            raise SdockerError(f"environment: {name!r} is not a variable's name")


def read(path: str = PATH) -> Config:
    """Returns the policy, or the defaults if there is no file."""
    try:
        with open(path, "rb") as file:
            for status in (os.fstat(file.fileno()), os.stat(os.path.dirname(os.path.abspath(path)))):
                if status.st_uid != 0 or status.st_mode & 0o022:
                    raise SdockerError(
                        "only root may own or write this file and its directory",
                        f"chown root {path}; chmod go-w {path}; and the same for the directory",
                    )
            return parse(file.read())
    except FileNotFoundError:
        return Config()
    except OSError as error:
        raise SdockerError(f"can't read {path}: {error.strerror}", "it should have mode 644") from None
    except SdockerError as error:
        raise SdockerError(f"{path}: {error.message}", error.hint or "correct it; no restart is needed") from None
