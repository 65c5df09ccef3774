"""The requests about a job's networks on a node. Their handlers are in keeper/network_handlers.py."""

from ..common.frozen import dataclass, field
from .operations import Operation, Table
from .values import Endpoint, Link


@dataclass(frozen=True)
class Member:
    """A running container on a network."""

    id: str
    name: str
    link: Link


@dataclass(frozen=True)
class NetworkInfo:
    id: str
    name: str
    created: str
    # `host` and `none` have neither.
    subnet: str = ""
    gateway: str = ""
    is_internal: bool = False
    labels: dict[str, str] = field(default_factory=dict)
    members: tuple[Member, ...] = ()


@dataclass(frozen=True)
class CreateNetwork(Operation[NetworkInfo]):
    """It needs a lasting keeper. The keeper chooses a subnet or a gateway that is left empty."""

    name: str
    is_internal: bool = False
    labels: Table = field(default_factory=dict)
    subnet: str = ""
    gateway: str = ""


@dataclass(frozen=True)
class ListNetworks(Operation[tuple[NetworkInfo, ...]]):
    """They come in the order of their names, and include `bridge`, `host` and `none`."""


@dataclass(frozen=True)
class InspectNetwork(Operation[NetworkInfo]):
    """Here and below, the start of a network's ID does for its name."""

    name: str


@dataclass(frozen=True)
class RemoveNetwork(Operation[None]):
    """It is refused while a container runs on the network."""

    name: str


@dataclass(frozen=True)
class ConnectNetwork(Operation[None]):
    """It holds at once for a running container, and for each later start."""

    container: str
    endpoint: Endpoint


@dataclass(frozen=True)
class DisconnectNetwork(Operation[None]):
    container: str
    network: str
