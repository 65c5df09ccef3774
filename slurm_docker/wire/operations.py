"""The requests other than `run`. Each class names the type of its result, and has a handler in daemon/handlers.py."""

import typing
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from .run import Description, TaskView
from .values import Finding, Login, Metadata, Selection

Result = TypeVar("Result")
Names = Annotated[tuple[str, ...], 1000]
Table = Annotated[dict[str, str], 1000]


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
    """A tar archive of its files comes as Data, once no task runs in it."""

    name: str


@dataclass(frozen=True)
class OpenRange(Operation[None]):
    """A Handle comes first: a user namespace in which the caller is root, and has their range."""


@dataclass(frozen=True)
class ListImages(Operation[tuple[ImageInfo, ...]]):
    pass


@dataclass(frozen=True)
class InspectImage(Operation[object]):
    """The result is in the form of Docker's own `inspect`."""

    name: str


@dataclass(frozen=True)
class PullImage(Operation[Pulled]):
    name: str


@dataclass(frozen=True)
class TagImage(Operation[None]):
    source: str
    target: str


@dataclass(frozen=True)
class RemoveImage(Operation[tuple[str, ...]]):
    """The result is the lines to print."""

    name: str
    force: bool


@dataclass(frozen=True)
class LoadImage(Operation[str]):
    """sdockerd asks for the upload. With no names the image gets `placeholder`, or its user could not see it."""

    names: Names
    placeholder: str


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


@dataclass(frozen=True)
class CheckLogin(Operation[str]):
    """The result is a token to keep in place of the password, if the registry gives one."""

    login: Login
