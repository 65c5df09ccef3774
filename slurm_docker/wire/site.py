"""The requests that sdockerd takes, and the places where it leaves things for users. helper/ has the handlers.

A connection carries one request, or any number of those that are RECURRING. The answer is Done, with the result that
the request's docstring names, or Failure.
"""

from typing import Annotated

from ..common.frozen import dataclass
from .config import Config

RUN = "/run/sdocker"
KEEPERS = f"{RUN}/keepers"
INVENTORY = f"{RUN}/gpus.json"
# How long sdockerd waits for a request.
REQUEST_SECONDS = 10


def keeper_socket(job: int, uid: int, gid: int) -> str:
    return f"{KEEPERS}/{job}.{uid}.{gid}"


def user_cache(config: Config, uid: int) -> str:
    """Returns the store in which release 0.2 kept what one user had pulled on this node."""
    return f"{config.stores.cache_directory}/sdocker-cache-{uid}"


def node_store(config: Config) -> str:
    """Returns the store of the images that were converted from the node's Docker."""
    return f"{config.stores.cache_directory}/sdocker-node-images"


@dataclass(frozen=True)
class StartKeeper:
    """The result is true once the caller's keeper takes connections, and false if the job has no extern step."""


@dataclass(frozen=True)
class MakeNamespace:
    """The result is the IdMaps of a new user namespace, whose descriptor comes with it. It needs no job."""


@dataclass(frozen=True)
class CheckPolicy:
    """Succeeds if sdockerd takes requests, which it does while the policy is valid."""


@dataclass(frozen=True)
class AppendAudit:
    """What a keeper says of a container that has ended. sdockerd adds the time, the user and the job."""

    step: str
    container: str
    image: str
    image_id: str
    gpus: Annotated[tuple[str, ...], 256]
    started: str
    result: str


@dataclass(frozen=True)
class PublishInventory:
    """Brings the file INVENTORY up to date."""


@dataclass(frozen=True)
class NodeImage:
    """An image of the node's Docker under one of its whole names."""

    name: str
    id: str
    digest: str = ""
    created: int = 0
    size: int = 0
    # Release 0.1 kept it in Docker for the caller alone.
    is_private: bool = False


@dataclass(frozen=True)
class NodeImages:
    images: tuple[NodeImage, ...] = ()
    # Docker is stopped, or is not installed.
    is_stopped: bool = False


@dataclass(frozen=True)
class FindNodeImages:
    """The result is NodeImages, with the one that has this name or ID. Without a name it has all."""

    name: str = ""


@dataclass(frozen=True)
class UpdateNodeStore:
    """Converts the image with this name or ID, if any, and gives the store's images the names that Docker has."""

    name: str = ""


@dataclass(frozen=True)
class SavePrivateImage:
    """Docker's archive of a private image of the caller's comes as Data."""

    name: str


@dataclass(frozen=True)
class RemovePrivateImage:
    name: str


# Every start sends these. They change nothing about the fork that answers them, which then waits for a further request.
RECURRING = (FindNodeImages, AppendAudit)
