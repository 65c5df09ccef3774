"""A job's networks on this node, and which containers run on them. router.py tells the kernel.

A container's settings say which networks it is to be on. It has its addresses only from its start to its end.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network

from ..common import forks
from ..common.errors import Conflict, NotFound, SdockerError
from ..common.frozen import replace
from ..plan.networks import endpoints, is_bridged
from ..rootfs.network_files import is_reachable_from_bridge, nodes_text, rows
from ..wire.config import NETWORKS
from ..wire.networks import CreateNetwork, Member, NetworkInfo
from ..wire.values import Endpoint, Link
from . import subnets
from .container import Container, now
from .name_server import Finding, NameServer
from .netlink import mac_of
from .router import Inside, Router

MAX_NETWORKS, MAX_ENDPOINTS = 2000, 64
# A Linux bridge has no more ports.
MAX_MEMBERS = 1023
KERNEL_HINT = "a node needs the kernel's modules bridge and veth for this; --network host and none don't"


def _new_id() -> str:
    return os.urandom(32).hex()


@dataclass(eq=False)
class Network:
    asked: CreateNetwork
    # `host` and `none` have only these defaults.
    subnet: IPv4Network = IPv4Network("0.0.0.0/32")  # noqa: RUF009, as it can't change
    gateway: IPv4Address = IPv4Address("0.0.0.0")  # noqa: RUF009
    id: str = field(default_factory=_new_id)
    created: str = field(default_factory=now)
    # The index of its bridge, which is made for its first container.
    bridge: int = 0
    plugs: dict[IPv4Address, "Plug"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.asked.name

    def info(self) -> NetworkInfo:
        info = NetworkInfo(self.id, self.name, self.created)
        if not is_bridged(self.name):
            return info
        members = tuple(Member(each.container.id, each.container.name, each.link) for each in [*self.plugs.values()])
        addresses = str(self.subnet), str(self.gateway)
        return NetworkInfo(
            info.id, info.name, info.created, *addresses, self.asked.is_internal, self.asked.labels, members
        )


@dataclass(eq=False)
class Plug:
    """A running container's place on a network."""

    container: Container
    network: Network
    address: IPv4Address
    link: Link
    # The index of the router's end of its link, once it has one.
    index: int = 0

    def is_called(self, name: str) -> bool:
        container = self.container
        own = (container.name, container.id[:12], container.plan.hostname, *self.link.endpoint.aliases)
        wanted = {name, name.removesuffix(f".{self.network.name.lower()}")}
        return any(each.lower() in wanted for each in own if each)


def _keep(container: Container, wanted: list[Endpoint]) -> None:
    """Has the container's later starts on these networks."""
    record = container.record
    request = record.settings.request
    request = replace(request, networking=replace(request.networking, endpoints=tuple(wanted)))
    record.settings = replace(record.settings, request=request)


class Networks:
    def __init__(self, users: int, pool: str) -> None:
        self._users = users
        self._pool = pool
        # Held for every change. The name server only reads, and does without.
        self._lock = threading.RLock()
        self._router: Router | None = None
        self._networks = {name: Network(CreateNetwork(name)) for name in ("host", "none")}
        self._plugs: dict[Container, tuple[Plug, ...]] = {}
        self._insides: dict[Container, Inside] = {}
        self._by_address: dict[str, Container] = {}
        self.create(CreateNetwork("bridge"))

    def all(self) -> list[Network]:
        return sorted(self._networks.copy().values(), key=lambda each: each.name)

    def find(self, text: str) -> Network:
        if network := self._networks.get(text):
            return network
        by_id = [each for each in self.all() if text and each.id.startswith(text)]
        if len(by_id) > 1:
            raise SdockerError(f"several networks' IDs start with {text}", "give more of the ID")
        if not by_id:
            hint = "networks belong to their job and node; `sdocker network create NAME` makes one"
            raise NotFound(f"network {text[:200]} not found", hint)
        return by_id[0]

    def create(self, asked: CreateNetwork) -> Network:
        if not re.fullmatch(r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,254}", asked.name) or asked.name == "default":
            raise SdockerError(
                f"{asked.name[:200]!r} can't be a network's name", "use up to 255 letters, digits and _.-"
            )
        if asked.gateway and not asked.subnet:
            raise SdockerError("a gateway needs its subnet", "add --subnet")
        with self._lock:
            if asked.name in self._networks:
                raise Conflict(f"network with name {asked.name} already exists", "use it, or choose another name")
            if len(self._networks) >= MAX_NETWORKS:
                raise SdockerError(f"the job has {MAX_NETWORKS} networks, the limit", "run `sdocker network prune`")
            taken = [each.subnet for each in self._networks.values()]
            subnet = subnets.checked(asked.subnet, taken) if asked.subnet else subnets.choose(self._pool, taken)
            network = self._networks[asked.name] = Network(asked, subnet, subnets.address(subnet, asked.gateway, ()))
        return network

    def remove(self, text: str) -> None:
        with self._lock:
            network = self.find(text)
            if network.name in NETWORKS:
                raise SdockerError(f"{network.name} is a pre-defined network and cannot be removed", "leave it")
            if network.plugs:
                names = ", ".join(each.container.name for each in network.plugs.values())[:400]
                raise SdockerError(f"network {network.name} has active endpoints", f"stop or disconnect {names}")
            del self._networks[network.name]
            if self._router and network.bridge:
                self._router.remove_bridge(network.bridge, network.subnet)

    def _note(self, container: Container, plugs: tuple[Plug, ...]) -> None:
        self._plugs[container] = plugs
        container.links = tuple(plug.link for plug in plugs)

    def _bridged(self, text: str) -> Network:
        network = self.find(text)
        if not is_bridged(network.name):
            raise SdockerError(f"a container can only start on {network.name}", f"run it with --network {network.name}")
        return network

    def _take_address(self, container: Container, endpoint: Endpoint) -> Plug:
        network = self._bridged(endpoint.network)
        if len(network.plugs) >= MAX_MEMBERS:
            raise SdockerError(f"{MAX_MEMBERS} containers run on {network.name}, the limit", "use a second network")
        address = subnets.address(network.subnet, endpoint.address, {network.gateway, *network.plugs})
        endpoint = replace(endpoint, network=network.name)
        addresses = str(address), network.subnet.prefixlen, str(network.gateway), mac_of(address).hex(":")
        plug = Plug(container, network, address, Link(endpoint, network.id, _new_id(), *addresses))
        network.plugs[address] = plug
        self._by_address[str(address)] = container
        self._note(container, (*self._plugs[container], plug))
        return plug

    def _plug_in(self, plug: Plug) -> None:
        network = plug.network
        inside = self._insides[plug.container]
        assert self._router
        with forks.doing(f"connect the container to the network {network.name}", KERNEL_HINT):
            if not network.asked.is_internal:
                self._router.lead_out()
            if not network.bridge:
                network.bridge = self._router.add_bridge(network.subnet, network.gateway, network.asked.is_internal)
            is_isolated = network.name == "bridge"
            plug.index = self._router.plug(inside, network.bridge, plug.address, network.subnet.prefixlen, is_isolated)
            self._router.add_gateway(inside, plug.index, network.gateway, network.asked.is_internal)

    def _unplug(self, plug: Plug, has_ended: bool) -> None:
        container = plug.container
        del plug.network.plugs[plug.address], self._by_address[str(plug.address)]
        self._note(container, tuple(each for each in self._plugs[container] if each is not plug))
        if self._router and plug.index:
            self._router.unplug(self._insides[container], plug.index, has_ended)

    @contextlib.contextmanager
    def joining(self, container: Container) -> Iterator[None]:
        """Goes around a container's build, which needs its address and makes its namespace."""
        try:
            with self._lock:
                self._plugs[container] = ()
                plugs = [self._take_address(container, each) for each in endpoints(container.record.settings.request)]
            container.plan = replace(container.plan, address=plugs[0].link.address if plugs else "")
            yield
            with self._lock:
                if self._router is None:
                    self._router = Router(self._users)
                    NameServer(*self._router.name_sockets, self._look_up)
                with forks.doing("enter the container's network"):
                    self._insides[container] = self._router.enter(container.network_namespace())
                for plug in plugs:
                    self._plug_in(plug)
        except BaseException:
            self.leave(container)
            raise

    def leave(self, container: Container) -> None:
        """Frees the addresses of a container that has ended."""
        if inside := self._insides.get(container):
            inside.flush()
        with self._lock:
            for plug in self._plugs.get(container, ()):
                self._unplug(plug, has_ended=True)
            self._plugs.pop(container, None)
            if inside := self._insides.pop(container, None):
                inside.close()

    def _is_on(self, endpoint: Endpoint, network: Network) -> bool:
        with contextlib.suppress(SdockerError):
            return self.find(endpoint.network) is network
        return False

    def connect(self, container: Container, endpoint: Endpoint) -> None:
        with container.lock, self._lock:
            network = self._bridged(endpoint.network)
            wanted = endpoints(container.record.settings.request)
            if not is_bridged(container.plan.network):
                raise SdockerError(
                    f"{container.name} has --network {container.plan.network}, which goes with no other",
                    "run it with --network bridge, or with a network of the job's own",
                )
            if any(self._is_on(each, network) for each in wanted):
                raise SdockerError(
                    f"endpoint with name {container.name} already exists in network {network.name}",
                    "disconnect it first, to change its aliases or address",
                )
            if len(wanted) >= MAX_ENDPOINTS:
                raise SdockerError(f"{container.name} is on {MAX_ENDPOINTS} networks, the limit", "disconnect one")
            if container in self._insides and container.state == "running":
                plug = self._take_address(container, endpoint)
                try:
                    self._plug_in(plug)
                except SdockerError:
                    self._unplug(plug, has_ended=False)
                    raise
            elif endpoint.address:
                subnets.address(network.subnet, endpoint.address, [network.gateway])
            _keep(container, [*wanted, replace(endpoint, network=network.name)])

    def disconnect(self, container: Container, text: str) -> None:
        with container.lock, self._lock:
            wanted = endpoints(container.record.settings.request)
            # A container that has ended may be on a network that is gone.
            rest = [each for each in wanted if each.network != text or not is_bridged(text)]
            if len(rest) == len(wanted):
                network = self._bridged(text)
                rest = [each for each in wanted if not self._is_on(each, network)]
            if len(rest) == len(wanted):
                hint = f"`sdocker inspect {container.name}` lists its networks"
                raise SdockerError(f"container {container.name} is not connected to network {text}", hint)
            for plug in self._plugs.get(container, ()):
                if plug.network is self.find(text):
                    self._unplug(plug, has_ended=False)
            _keep(container, rest)

    def _look_up(self, client: str, name: str) -> Finding:
        container = self._by_address.get(client)
        if container is None:
            return Finding()
        networks = [plug.network for plug in self._plugs.get(container, ())]
        for network in networks:
            plugs = [] if network.name == "bridge" else [*network.plugs.values()]
            if name.endswith(".in-addr.arpa"):
                found = [
                    f"{each.container.name}.{network.name}" for each in plugs if each.address.reverse_pointer == name
                ]
            else:
                found = [each.link.address for each in plugs if each.is_called(name)]
            if found:
                return Finding(found)
        # A question to a server outside would be a way out.
        if all(network.asked.is_internal for network in networks):
            return Finding()
        if container.plan.networking.dns:
            return Finding(servers=container.plan.networking.dns)
        return _on_the_node(name)

    def has_own(self) -> bool:
        return len(self._networks) > len(NETWORKS)

    def close(self) -> None:
        with self._lock:
            if self._router:
                self._router.close()


def _on_the_node(name: str) -> Finding:
    hosts = rows(nodes_text("/etc/hosts"))
    known = [
        address for address, *names in hosts if name in map(str.lower, names) and is_reachable_from_bridge(address)
    ]
    servers = [words[1] for words in rows(nodes_text("/etc/resolv.conf")) if words[0] == "nameserver"]
    return Finding(known, servers[:3] or ["127.0.0.1"])
