"""The values that several messages and files have in common."""

from typing import Annotated, Literal

from ..common.frozen import dataclass, field

MountKind = Literal["bind", "volume", "tmpfs", "scratch", "directory"]
LogDriver = Literal["none", "json-file", "local", "journald"]
Status = Literal["ok", "warn", "fail", "skip"]
Route = Literal["none", "cdi", "hook", "binds", "amd"]


@dataclass(frozen=True)
class Mount:
    """`scratch` is an empty directory of the caller's on the container's layer; `directory` only has to exist."""

    kind: MountKind
    target: str
    source: str = ""
    read_only: bool = False
    no_exec: bool = False
    follows_host: bool = False
    size: int = 0
    mode: int = 0o1777
    # `user` mounts were asked for. The others are left out where they can't be had.
    origin: Literal["user", "default", "site", "launcher"] = "user"
    # A volume's name, and whether it gets the image's files while it is empty. Its `source` is filled in later.
    volume: str = ""
    fills: bool = True
    # If a bind's source is a squashfs or SIF file whose content is to show: the path in that, such as "/".
    image_path: str = ""


@dataclass(frozen=True)
class Endpoint:
    """A container's place on a network, as it was asked for. The keeper chooses an address that is left empty."""

    network: str
    aliases: Annotated[tuple[str, ...], 64] = ()
    address: str = ""


@dataclass(frozen=True)
class Link:
    """An endpoint, with what it has while its container runs."""

    endpoint: Endpoint
    network_id: str = ""
    id: str = ""
    address: str = ""
    prefix_length: int = 0
    gateway: str = ""
    mac: str = ""


@dataclass(frozen=True)
class Networking:
    """What a container asks of its networks, besides the one that --network names first."""

    # All of its networks. None stands for that one alone.
    endpoints: Annotated[tuple[Endpoint, ...], 64] | None = None
    dns: Annotated[tuple[str, ...], 64] = ()
    dns_search: Annotated[tuple[str, ...], 64] = ()
    dns_options: Annotated[tuple[str, ...], 64] = ()
    # As in "80/tcp". With `publishes_all`, these and the image's get a port of the node's.
    exposed: Annotated[tuple[str, ...], 4096] = ()
    publishes_all: bool = False


@dataclass(frozen=True)
class Port:
    """In a request, the kernel is to choose an `outside` that is 0."""

    address: str
    outside: int
    inside: int


@dataclass(frozen=True)
class HealthCheck:
    """As Docker has it. What is empty or 0 is left to the image, and then to the default."""

    # NONE, CMD with a command's words, or CMD-SHELL with a line for the shell.
    test: Annotated[tuple[str, ...], 1000] = ()
    retries: int = 0
    # In nanoseconds.
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    start_interval: int = 0


@dataclass(frozen=True)
class Metadata:
    """What the keeper remembers of a `run` line for later commands."""

    arguments: Annotated[tuple[str, ...], 4096] = ()
    entrypoint: str | None = None
    labels: Annotated[dict[str, str], 4096] = field(default_factory=dict)
    ports: Annotated[tuple[Port, ...], 256] = ()
    stop_signal: int = 0
    stop_seconds: int = 10
    remove: bool = True
    health_check: HealthCheck = HealthCheck()
    # The most bytes that its log keeps.
    log_size: int = 100 * 10**6


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG instance, which has its card's `pci` and `minor`. AMD's `minor` is that of its render node."""

    uuid: str
    pci: str
    minor: int
    name: str = ""
    slurm_index: int | None = None
    vendor: Literal["nvidia", "amd"] = "nvidia"
    # The device files that open a MIG instance, and those for graphics.
    caps: tuple[str, ...] = ()
    drm: tuple[str, ...] = ()
    # As an image's requirements name them, such as "tesla" and "8.6". Empty if NVML doesn't tell.
    brand: str = ""
    arch: str = ""
    # The kernel's driver has this GPU, but NVML can't reach it.
    is_lost: bool = False

    @property
    def device(self) -> str:
        return f"/dev/nvidia{self.minor}" if self.vendor == "nvidia" else f"/dev/dri/renderD{self.minor}"

    @property
    def files(self) -> tuple[str, ...]:
        return self.device, *self.caps


@dataclass(frozen=True)
class Selection:
    gpus: tuple[Gpu, ...] = ()
    # What the task's own CUDA_VISIBLE_DEVICES would call each of them.
    native_names: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Image:
    name: str
    id: str
    env: Annotated[dict[str, str], 10000] = field(default_factory=dict)
    entrypoint: Annotated[tuple[str, ...], 10000] = ()
    command: Annotated[tuple[str, ...], 10000] = ()
    workdir: str = ""
    volumes: Annotated[tuple[str, ...], 1000] = ()
    stop_signal: str = ""
    exposed: Annotated[tuple[str, ...], 2**17] = ()
    user: str = ""
    # For an image in squashfs files: each by its name in a request, the top one first.
    parts: Annotated[tuple[str, ...], 16] = ()
    # Docker's ID for a copy whose files stand in for the image's, and the UID:GID that owns all of them, if one does.
    # Only direct mode makes such copies.
    copy: str = ""
    owner: str = ""
    health_check: HealthCheck = HealthCheck()

    @property
    def files(self) -> str:
        return "+".join(self.parts) or self.copy or self.id


@dataclass(frozen=True)
class Identity:
    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    home: str
    group_names: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class Account:
    """A user of the image's."""

    uid: int
    gid: int
    name: str
    home: str


@dataclass(frozen=True)
class IdMaps:
    """The lines of a user namespace's uid_map and gid_map: the first id inside, the first outside, and how many."""

    users: tuple[tuple[int, int, int], ...]
    groups: tuple[tuple[int, int, int], ...]

    @property
    def has_range(self) -> bool:
        return len(self.users) > 1


@dataclass(frozen=True)
class Allocation:
    """Memory is in bytes, with 0 for no limit; `memory_and_swap` is their sum."""

    job: int
    step: str
    cpus: str = ""
    memory_nodes: str = ""
    memory: int = 0
    memory_and_swap: int = 0
    # Differs between the runs of a requeued job.
    run: int = 0


@dataclass(frozen=True)
class Login:
    registry: str
    username: str = ""
    password: str = ""
    token: str = ""


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    fix: str = ""
