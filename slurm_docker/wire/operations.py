"""The requests other than `run`. Each class names the type of its result, and has a handler in daemon/handlers.py."""

import typing
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Literal, TypeVar

from .helpers import DriverSetup
from .run import Description, TaskView
from .store import Places
from .values import Finding, Gpu, Metadata, Selection

Result = TypeVar("Result")
Names = Annotated[tuple[str, ...], 1000]
Table = Annotated[dict[str, str], 1000]
# A file or directory; one that was deleted; and a directory that is new with all that is in it.
CHANGED, DELETED, REPLACED = b"C", b"D", b"R"


class Operation(Generic[Result]):
    @classmethod
    def result_type(cls) -> Any:
        return typing.get_args(vars(cls)["__orig_bases__"][0])[0]


@dataclass(frozen=True)
class ContainerInfo:
    """A container, as `ps` and `inspect` show it."""

    id: str
    name: str
    running: bool
    status: int
    pid: int
    started: str
    ended: str
    metadata: Metadata
    plan: Description


@dataclass(frozen=True)
class Usage:
    container: ContainerInfo
    cpu_seconds: float
    memory: int
    threads: int


@dataclass(frozen=True)
class ImageInfo:
    repository: str
    tag: str
    digest: str
    id: str
    created: int
    size: int


@dataclass(frozen=True)
class Pulled:
    digest: str
    is_new: bool


@dataclass(frozen=True)
class DockerVersion:
    version: str
    api_version: str
    storage_driver: str


@dataclass(frozen=True)
class ListGpus(Operation[Selection]):
    task: TaskView


@dataclass(frozen=True)
class LocateRankZero(Operation[str]):
    """The node of the first task of the caller's step."""


@dataclass(frozen=True)
class CheckHealth(Operation[tuple[Finding, ...]]):
    pass


@dataclass(frozen=True)
class ReadVersion(Operation[DockerVersion]):
    pass


@dataclass(frozen=True)
class ListContainers(Operation[tuple[ContainerInfo, ...]]):
    ended_too: bool


@dataclass(frozen=True)
class InspectContainer(Operation[ContainerInfo]):
    name: str


@dataclass(frozen=True)
class WaitContainer(Operation[int]):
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
class ExportContainer(Operation[None]):
    """For one that release 0.1 started: a tar archive of its files comes as Data, once no task runs in it."""

    name: str


@dataclass(frozen=True)
class OpenFiles(Operation[bool]):
    """A Handle on its root comes first, and then one on a user namespace to read it in, if the node allows that.

    For a `copy` the root of a running container has its mounts. `save` waits until no task runs in it. The result is
    false for a container of release 0.1, which has only ExportContainer.
    """

    name: str
    purpose: Literal["copy", "commit", "export", "save"]


@dataclass(frozen=True)
class ReadEnvironmentFile(Operation[dict[str, str]]):
    """Asks what /etc/environment sets in a container's image, without the container's changes."""

    name: str


@dataclass(frozen=True)
class ListChanges(Operation[None]):
    """They come as Data: each a letter from above, a path, and a NUL."""

    name: str


@dataclass(frozen=True)
class EnginePlaces:
    runtime: str
    data: str
    subnet: str


@dataclass(frozen=True)
class LocateEngine(Operation[EnginePlaces]):
    """The directories of the job's own Docker. It is refused with what is missing if the job can't have one."""


@dataclass(frozen=True)
class HostEngine(Operation[None]):
    """Moves the caller into its job's extern step. A Handle comes first: the user namespace for the engine."""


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
    task: TaskView


@dataclass(frozen=True)
class ReadPlaces(Operation[Places]):
    pass


@dataclass(frozen=True)
class NodeImage:
    id: str
    # Its name is one of the user's own, as release 0.1 and the classic builder keep those in Docker.
    is_own: bool


@dataclass(frozen=True)
class LocateImage(Operation[NodeImage]):
    """In the node's Docker."""

    name: str


@dataclass(frozen=True)
class OpenRange(Operation[None]):
    """A Handle comes first: a user namespace in which the caller is root, and has their range."""


@dataclass(frozen=True)
class ListImages(Operation[tuple[ImageInfo, ...]]):
    pass


@dataclass(frozen=True)
class InspectImage(Operation[dict[str, object]]):
    """The result is in the form of Docker's own `inspect`."""

    name: str


@dataclass(frozen=True)
class ReadHistory(Operation[tuple[dict[str, object], ...]]):
    """The result is in the form of OCI's config."""

    name: str


@dataclass(frozen=True)
class PullImage(Operation[Pulled]):
    name: str


@dataclass(frozen=True)
class RemoveImage(Operation[tuple[str, ...]]):
    """The result is the lines to print."""

    name: str
    force: bool


@dataclass(frozen=True)
class SaveImages(Operation[None]):
    """Docker's archive comes as Data."""

    names: Names


@dataclass(frozen=True)
class BuildImage(Operation[str]):
    """sdockerd asks for the context as an upload, and sends the output as Data. The result is the image's ID."""

    dockerfile: str
    names: Names
    arguments: Table
    labels: Table
    target: str
    network: str
    pull: bool
