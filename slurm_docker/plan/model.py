"""The planner's own types. None of them leaves the process, so they can change freely."""

from ..common.frozen import dataclass, field
from ..wire.values import Allocation, Gpu, Identity, Image, LogDriver, Metadata, Mount, Route

# sdocker's own files in a container. /dev is a fresh tmpfs, so no image can lay a symlink in their way.
INSIDE = "/dev/.sdocker"
# An image with no files, made on the node when it is first asked for. The shim needs none.
EMPTY_IMAGE = "sdocker.invalid/empty:latest"
SLURM_COMMANDS = ("srun", "sbatch", "salloc", "squeue", "scontrol", "scancel", "sinfo", "sacct", "sstat")
# Where they appear inside. A directory of our own would drop off the PATH of a login shell.
OUTSIDE_COMMANDS = "/usr/local/bin"

# Where the binds route puts them. NVIDIA's images have this on their search path already.
DRIVER_LIBRARIES = "/usr/local/nvidia/lib64"


@dataclass(frozen=True)
class Device:
    """One that is not a GPU. `kind` is its GRES's name, or else says where it comes from. CDI's are known by `name`."""

    kind: str
    name: str
    files: tuple[str, ...]
    by_cdi: bool = False


@dataclass(frozen=True)
class Driver:
    """How the GPUs and their driver get into a container. `files` are (host path, path inside)."""

    route: Route = "none"
    devices: tuple[str, ...] = ()
    files: tuple[tuple[str, str], ...] = ()
    version: str = ""
    graphics: bool = False


@dataclass(frozen=True)
class Plan:
    """A container. Ranks of one launch whose plans are equal may share it."""

    image: Image
    identity: Identity
    allocation: Allocation
    gpus: tuple[Gpu, ...]
    driver: Driver
    mounts: tuple[Mount, ...]
    workdir: str
    network: str
    host_ipc: bool
    host_pid: bool
    shm_size: int
    read_only: bool
    log_driver: LogDriver
    outside_commands: tuple[str, ...]
    hard_limits: tuple[int, ...]
    name: str
    # What Docker and NVIDIA's hook see. The user's variables go straight to the shim, and never here.
    engine_env: dict[str, str]
    site_env: dict[str, str]
    warnings: tuple[str, ...] = ()
    # The command appears as root.
    root: bool = False
    low_ports: bool = False
    hostname: str = ""
    extra_hosts: tuple[tuple[str, str], ...] = ()
    memory_limit: int = 0
    # The running container that the task enters, and which of its GPUs the task has, as indices inside.
    joins: str = ""
    joined_gpus: str = ""
    devices: tuple[Device, ...] = ()
    resource_env: dict[str, str] = field(default_factory=dict)

    @property
    def device_files(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.driver.devices, *(path for each in self.devices for path in each.files)]))


@dataclass(frozen=True)
class Summary:
    """A container, as `ps` and `inspect` show it."""

    id: str
    name: str
    running: bool
    status: int
    pid: int
    started: str
    ended: str
    metadata: Metadata
    plan: Plan


@dataclass(frozen=True)
class Order:
    """A request about a container or an image. Each kind of request reads the fields that it needs."""

    target: str = ""
    names: tuple[str, ...] = ()
    force: bool = False
    signal: int = 0
    seconds: int | None = None
    follow: bool = False
    timestamps: bool = False
    tail: int = -1
    since: int = 0
    until: int = 0
    # The job that the caller believes itself in, for the wording of a refusal.
    job: str = ""


@dataclass(frozen=True)
class Build:
    dockerfile: str
    names: tuple[str, ...] = ()
    arguments: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    target: str = ""
    network: str = "host"
    pull: bool = False
