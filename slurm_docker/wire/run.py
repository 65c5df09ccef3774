"""The messages of a task's start: RunRequest, the keeper's Description, Sources, and the keeper's Started."""

from typing import Annotated, Literal

from ..common.frozen import dataclass, field
from .values import Account, Allocation, Gpu, Identity, Image, LogDriver, Metadata, Mount, Networking, Port, Route

# `auto` is `shared` for ranks, and `shared` is `host` unless the job has its own namespace.
Sharing = Literal["auto", "shared", "host", "private"]
# What to do about a container that has the request's name: Docker's `run`, `exec` and `start`, or one of pyxis's modes.
Reuse = Literal["never", "guest", "start", "auto", "create", "exec", "no_exec"]
# The tool whose defaults a container gets. plan/front_ends.py has the table.
FrontEnd = Literal["sdocker", "spank", "docker", "apptainer"]
# An image name that stands for a file, which the client sends if the keeper asks for it.
FILE_IMAGE = "file:"
MAX_MOUNTS = 200
# How often a flag may be given.
MAX_REPEATS = 64
# CUDA uses the lowest channel that it may open.
MAX_CHANNELS = 16


@dataclass(frozen=True)
class GpuChoice:
    """One narrowing of the task's GPUs. With neither `count` nor `names`, it takes them all."""

    source: str
    count: int | None = None
    names: Annotated[tuple[str, ...], 1024] | None = None
    strict: bool = True


@dataclass(frozen=True)
class TaskView:
    """What only the task can see. The user can forge all of it, so it never grants anything."""

    directory: str = ""
    usable_devices: Annotated[tuple[str, ...], 4096] = ()
    filtered: bool = False
    variables: Annotated[dict[str, str], 64] = field(default_factory=dict)
    # Equal for the ranks of one launch of one command line; empty for a lone task.
    launch: str = ""
    rank: str = ""
    # The first of the IMEX channels that it may open. Slurm makes a job's in the step's own mount namespace.
    channels: Annotated[tuple[str, ...], MAX_CHANNELS] = ()


@dataclass(frozen=True)
class RunRequest:
    image: str
    task: TaskView = TaskView()
    pull: Literal["missing", "always", "never"] = "missing"
    quiet: bool = False
    mounts: Annotated[tuple[Mount, ...], MAX_MOUNTS] = ()
    gpus: Annotated[tuple[GpuChoice, ...], MAX_REPEATS] = ()
    driver_capabilities: Annotated[tuple[str, ...], MAX_REPEATS] = ()
    user: str = ""
    name: str = ""
    workdir: str = ""
    create_workdir: bool = True
    mount_directory: bool = True
    # host, none, bridge, one of the job's own, or container:NAME.
    # Empty for the front end's default.
    network: str = ""
    networking: Networking = Networking()
    ipc: Sharing = "auto"
    pid: Sharing = "auto"
    shm_size: int = 0
    read_only: bool = False
    log_driver: LogDriver = "none"
    # The commands that the shim stands in for, and has the agent run outside.
    outside_commands: Annotated[tuple[str, ...], MAX_REPEATS] = ()
    dry_run: bool = False
    reuse: Reuse = "never"
    detach: bool = False
    # For Docker's `create`: the container is planned and given its files, and nothing runs.
    only_creates: bool = False
    # The client will ask for its files once the command has ended.
    saves: bool = False
    writable: bool = False
    # How many of the task's CPUs to use, and the bytes of its memory; 0 is all.
    cpus: int = 0
    memory: int = 0
    # The most processes and threads that each of its users may have. 0 is the default, and -1 no limit.
    pids_limit: int = 0
    devices: Annotated[tuple[str, ...], MAX_REPEATS] = ()
    # Swarm's generic resources: a name, with a count or a GPU's UUID.
    resources: Annotated[tuple[tuple[str, str], ...], MAX_REPEATS] = ()
    groups: Annotated[tuple[str, ...], MAX_REPEATS] = ()
    # The flags that asked for more rights, as they were written.
    privileges: Annotated[tuple[str, ...], 256] = ()
    dropped_capabilities: Annotated[tuple[str, ...], MAX_REPEATS] = ()
    no_new_privileges: bool = False
    hostname: str = ""
    # The digits that the container's ID is to start with, where its host is named for those.
    id_start: str = ""
    extra_hosts: Annotated[tuple[tuple[str, str], ...], MAX_REPEATS] = ()
    metadata: Metadata = Metadata()
    # Whether the image is a file that can be mounted as it is. Any other file is an archive, which is converted.
    is_squashfs: bool = False
    # The user's own NVIDIA_REQUIRE_* and NVIDIA_DISABLE_REQUIRE, which win over the image's.
    requirements: Annotated[dict[str, str], MAX_REPEATS] = field(default_factory=dict)
    # The site's mounts at and below these paths are left out.
    unmounts: Annotated[tuple[str, ...], MAX_REPEATS] = ()
    # HOME inside, in place of the account's. Only the request's own mounts put anything there.
    home: str = ""
    # The user asked not to see their home, which a running container may have mounted.
    without_home: bool = False
    # Containers whose binds and volumes it gets too, each as NAME or NAME:MODE.
    volumes_from: Annotated[tuple[str, ...], MAX_REPEATS] = ()
    # The directory and the ID of the kept container that this starts.
    kept: str = ""
    kept_id: str = ""
    front_end: FrontEnd = "sdocker"


@dataclass(frozen=True)
class Process:
    """What the user has asked of a container's command, with nothing of the task's added."""

    arguments: tuple[str, ...] = ()
    # None keeps the image's entrypoint and default command; "" clears both.
    entrypoint: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    tty: bool = False
    # Whether a detached command has a stdin, and whether that ends when the first who attaches to it leaves.
    open_stdin: bool = False
    stdin_once: bool = False
    # Each resource's number, with its soft and hard limit.
    ulimits: tuple[tuple[int, int, int], ...] = ()
    cpuset: tuple[int, ...] = ()
    # The mounts' sources that are created if they are missing.
    creatable: tuple[str, ...] = ()
    # The JSON that a client of the API has created it with, and expects to read back.
    asked: str = ""


@dataclass(frozen=True)
class Settings:
    """All that it takes to start a container again."""

    request: RunRequest
    process: Process


@dataclass(frozen=True)
class Description:
    """As much of a container's plan as its tasks need, and as `inspect` and `--dry-run` show. Its record has it too."""

    image: Image
    identity: Identity
    allocation: Allocation
    gpus: tuple[Gpu, ...]
    route: Route
    device_files: tuple[str, ...]
    mounts: tuple[Mount, ...]
    workdir: str
    network: str
    host_ipc: bool
    host_pid: bool
    shm_size: int
    read_only: bool
    log_driver: LogDriver
    outside_commands: tuple[str, ...]
    name: str
    hostname: str
    root: bool
    memory_limit: int
    engine_env: dict[str, str]
    site_env: dict[str, str]
    resource_env: dict[str, str]
    warnings: tuple[str, ...]
    # The running container that the task enters, and which of its GPUs the task has, as indices inside.
    joins: str = ""
    joined_gpus: str = ""
    # Whom the command appears as, unless that is the caller, and whether the image's other users exist too.
    account: Account | None = None
    has_range: bool = False
    # Those that root has in a sandbox.
    capabilities: tuple[str, ...] = ()
    front_end: FrontEnd = "sdocker"


@dataclass(frozen=True)
class Source:
    """What a bind's source is, as the task has found it."""

    path: str
    is_file: bool
    device: int
    inode: int


@dataclass(frozen=True)
class Sources:
    """It comes with a copy of the task's mount namespace, unless the keeper has the same mounts."""

    # By the bind's target. One that the task can't reach is left out.
    binds: dict[str, Source]
    # Those that a later `exec` gets too.
    variables: dict[str, str]
    process: Process = Process()
    # Those on which the task listens for the container.
    ports: tuple[Port, ...] = ()


@dataclass(frozen=True)
class Started:
    """It comes with the client's socket to the monitor, and with the task's line if the client is to start that."""

    id: str
    # Those that --cpus leaves the task.
    cpus: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()
    # Those that the container was started with.
    variables: dict[str, str] = field(default_factory=dict)
