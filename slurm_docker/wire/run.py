"""The messages of a task's start."""

from typing import Literal

from ..common.frozen import dataclass, field
from .values import LogDriver, Metadata, Mount

# `auto` is `shared` for ranks, and `shared` is `host` unless the job has its own namespace.
Sharing = Literal["auto", "shared", "host", "private"]
# What to do about a container that has the request's name: Docker's `run` and `exec`, or one of pyxis's modes.
Reuse = Literal["never", "guest", "auto", "create", "exec", "no_exec"]
# An image name that stands for a file, which the client sends if the node asks for it.
FILE_IMAGE = "file:"


@dataclass(frozen=True)
class GpuChoice:
    """One narrowing of the task's GPUs. With neither `count` nor `names`, it takes them all."""

    source: str
    count: int | None = None
    names: tuple[str, ...] | None = None
    strict: bool = True


@dataclass(frozen=True)
class TaskView:
    """What only the task can see. The user can forge all of it, so it never grants anything."""

    directory: str = ""
    usable_devices: tuple[str, ...] = ()
    filtered: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    # Equal for the ranks of one launch of one command line; empty for a lone task.
    launch: str = ""
    rank: str = ""


@dataclass(frozen=True)
class RunRequest:
    image: str
    task: TaskView = TaskView()
    pull: Literal["missing", "always", "never"] = "missing"
    quiet: bool = False
    mounts: tuple[Mount, ...] = ()
    gpus: tuple[GpuChoice, ...] = ()
    driver_capabilities: tuple[str, ...] = ()
    user: str = ""
    name: str = ""
    workdir: str = ""
    create_workdir: bool = True
    mount_directory: bool = True
    network: str = "host"
    ipc: Sharing = "auto"
    pid: Sharing = "auto"
    shm_size: int = 0
    read_only: bool = False
    log_driver: LogDriver = "none"
    # The commands that the shim stands in for, and has the agent run outside.
    outside_commands: tuple[str, ...] = ()
    dry_run: bool = False
    reuse: Reuse = "never"
    detach: bool = False
    writable: bool = False
    # How many of the task's CPUs to use, and the bytes of its memory; 0 is all.
    cpus: int = 0
    memory: int = 0
    devices: tuple[str, ...] = ()
    # Swarm's generic resources: a name, with a count or a GPU's UUID.
    resources: tuple[tuple[str, str], ...] = ()
    groups: tuple[str, ...] = ()
    # The flags that asked for more rights, as they were written.
    privileges: tuple[str, ...] = ()
    hostname: str = ""
    extra_hosts: tuple[tuple[str, str], ...] = ()
    metadata: Metadata = Metadata()


@dataclass(frozen=True)
class Started:
    """A task's place in a container. `cpus` are those that --cpus leaves it."""

    id: str
    cpus: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()
