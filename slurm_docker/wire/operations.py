"""The requests other than `run`. Each class names the type of its result, and has a handler in keeper/handlers.py."""

import typing
from typing import Annotated, Any, Generic, Literal, TypeVar

from ..common.frozen import dataclass, field
from .driver import DriverSetup
from .run import Description, Settings, TaskView
from .values import Gpu, IdMaps, Link, Metadata, Port, Selection

Result = TypeVar("Result")
Names = Annotated[tuple[str, ...], 1000]
Table = Annotated[dict[str, str], 1000]
# A file or directory; one that was deleted; and a directory that hides what the image has in it.
CHANGED, DELETED, REPLACED = b"C", b"D", b"R"


class Operation(Generic[Result]):
    @classmethod
    def result_type(cls) -> Any:
        return typing.get_args(vars(cls)["__orig_bases__"][0])[0]


@dataclass(frozen=True)
class Probe:
    """One run of a health check."""

    started: str
    ended: str
    status: int
    output: str


@dataclass(frozen=True)
class Health:
    status: Literal["starting", "healthy", "unhealthy"] = "starting"
    failures: int = 0
    # The last few, the oldest first.
    probes: tuple[Probe, ...] = ()


@dataclass(frozen=True)
class ContainerInfo:
    """A container, as `ps` and `inspect` show it."""

    id: str
    name: str
    # Only the API's server, which has the restart policies, says `restarting`.
    state: Literal["created", "running", "paused", "exited", "restarting"]
    status: int
    pid: int
    # These times are empty until it has come to that.
    created: str
    started: str
    ended: str
    metadata: Metadata
    plan: Description
    # Its networks, and the ports that it has published now. Those that were asked for are in `metadata`.
    links: tuple[Link, ...] = ()
    ports: tuple[Port, ...] = ()
    is_oom_killed: bool = False
    health: Health | None = None
    # Whether files that were to outlive it are still only here.
    has_unsaved_files: bool = False
    # When it was last sent a signal, or told to stop.
    signalled: str = ""
    # Only InspectContainer gives these.
    settings: Settings | None = None

    @property
    def running(self) -> bool:
        return self.state in ("running", "paused")


@dataclass(frozen=True)
class Usage:
    container: ContainerInfo
    cpu_seconds: float
    memory: int
    threads: int


@dataclass(frozen=True)
class Trace:
    """Something that sdocker has put among a container's files. The defaults stand for a directory."""

    # Of the content, or of a link's text.
    digest: str = ""
    # The content that it replaced, in hex.
    original: str | None = None
    # For /etc/passwd and /etc/group, the lines that are ours.
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class OpenedFiles:
    # By their paths, with no slash in front.
    traces: dict[str, Trace]
    # The image's modes at the paths that were opened to their owner.
    modes: dict[str, int]
    # If all files seem to be the caller's, the ids of the image's user that new ones stand for.
    acting: tuple[int, int] | None
    # What the image's own /etc/environment sets.
    environment: dict[str, str]


@dataclass(frozen=True)
class ListGpus(Operation[Selection]):
    task: TaskView


@dataclass(frozen=True)
class LocateRankZero(Operation[str]):
    """The node of the first task of the caller's step."""


@dataclass(frozen=True)
class ListContainers(Operation[tuple[ContainerInfo, ...]]):
    ended_too: bool


@dataclass(frozen=True)
class InspectContainer(Operation[ContainerInfo]):
    name: str


@dataclass(frozen=True)
class WaitContainer(Operation[int]):
    """Data of stream 0 comes as soon as the wait has begun."""

    name: str
    until: Literal["not-running", "next-exit", "removed"] = "not-running"


@dataclass(frozen=True)
class AttachContainer(Operation[int]):
    """Follows the command that runs, or else the next one, and gives its status.

    With `stdin`, a Handle comes first if the command has one. Data of stream 0 then says that the client is attached,
    and the output follows as Data.
    """

    name: str
    stdin: bool


@dataclass(frozen=True)
class ResizeTerminal(Operation[None]):
    name: str
    rows: int
    columns: int


@dataclass(frozen=True)
class PauseContainer(Operation[None]):
    name: str
    paused: bool


@dataclass(frozen=True)
class RenameContainer(Operation[None]):
    name: str
    new_name: str


@dataclass(frozen=True)
class ListProcesses(Operation[tuple[int, ...]]):
    """The container's processes, by the node's numbers."""

    name: str


@dataclass(frozen=True)
class KillContainer(Operation[None]):
    name: str
    signal: int


@dataclass(frozen=True)
class StopContainer(Operation[None]):
    """With None, what the container was started with holds."""

    name: str
    signal: int | None
    seconds: int | None
    # It then stays in spite of --rm.
    restarts: bool = False


@dataclass(frozen=True)
class RemoveContainer(Operation[None]):
    name: str
    force: bool


@dataclass(frozen=True)
class ReadLogs(Operation[None]):
    """The log comes as Data. The times are seconds since 1970, with 0 for no bound, and a negative `tail` is all."""

    name: str
    follow: bool
    timestamps: bool
    tail: int
    since: int
    until: int


@dataclass(frozen=True)
class ReadStats(Operation[tuple[Usage, ...]]):
    """With no names, of the job's containers."""

    names: Names
    ended_too: bool


@dataclass(frozen=True)
class OpenFiles(Operation[OpenedFiles]):
    """A Handle comes first: its root, a user namespace in which to read that as root, and its image's parts.

    For a `copy` the root of a running container has its mounts. `save` waits until no task runs in it. The files
    stay until the connection closes, and with `pauses` its processes stand still until then.
    """

    name: str
    purpose: Literal["copy", "read", "save"]
    pauses: bool = False


@dataclass(frozen=True)
class ListChanges(Operation[None]):
    """They come as Data: each a letter from above, a path, and a NUL."""

    name: str


@dataclass(frozen=True)
class Event:
    """Something that has happened to a container. The action and the details have Docker's names."""

    nanoseconds: int
    action: str
    id: str
    name: str
    image: str
    labels: dict[str, str]
    details: dict[str, str]


@dataclass(frozen=True)
class ReadEvents(Operation[None]):
    """Each Event comes as Data, in JSON. The times are nanoseconds since 1970, with 0 for no bound."""

    since: int
    until: int


@dataclass(frozen=True)
class StartApi(Operation[str]):
    """Gives the path of the socket for Docker's API. The server is executed with the listener's number added."""

    argv: Names
    env: Annotated[dict[str, str], 10000]


@dataclass(frozen=True)
class EnginePlaces:
    runtime: str
    data: str
    subnet: str
    # Those of its user namespace.
    ids: IdMaps


@dataclass(frozen=True)
class LocateEngine(Operation[EnginePlaces]):
    """The directories of the job's own Docker. It is refused with what is missing if the job can't have one."""


@dataclass(frozen=True)
class StartEngine(Operation[None]):
    """Executes this as root of the user's range, unless the engine runs. A Handle comes first: its pidfd."""

    argv: Names
    env: Table


@dataclass(frozen=True)
class StopEngine(Operation[None]):
    """Returns when the engine and its containers have ended."""


@dataclass(frozen=True)
class StopEngineWithJob(Operation[None]):
    """Has its containers stopped gently at the job's end. That may take a step, which a build can do without."""


@dataclass(frozen=True)
class EngineGpus:
    """The engine keeps this for its hook, as gpus.json."""

    gpus: tuple[Gpu, ...] = ()
    # Those that come with any GPU.
    devices: tuple[str, ...] = ()
    driver: DriverSetup = field(default_factory=DriverSetup)
    cuda_version: str = ""
    version: int = 1


@dataclass(frozen=True)
class PlanEngineGpus(Operation[EngineGpus]):
    """All of the job's GPUs on this node, with their driver."""
