"""Networks, and a container's networks and ports, in the fields of Docker's `inspect`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..common.filters import Filters, has_name, is_true, passes
from ..wire.config import NETWORKS
from ..wire.networks import NetworkInfo
from ..wire.operations import ContainerInfo
from ..wire.run import RunRequest
from ..wire.values import Endpoint, Link, Port

FILTERS = ("id", "name", "driver", "label", "label!", "scope", "type", "dangling")
PRUNE_FILTERS = ("label", "label!")


def driver(network: NetworkInfo) -> str:
    return {"host": "host", "none": "null"}.get(network.name, "bridge")


def is_unused(network: NetworkInfo) -> bool:
    return network.name not in NETWORKS and not network.members


def matches(network: NetworkInfo, filters: Filters) -> bool:
    tests: dict[str, Callable[[str], bool]] = {
        "id": network.id.startswith,
        "name": lambda text: has_name(text, network.name),
        "driver": lambda text: text == driver(network),
        "scope": lambda text: text == "local",
        "type": lambda text: text == ("builtin" if network.name in NETWORKS else "custom"),
        "dangling": lambda text: is_true("dangling", text) == is_unused(network),
    }
    return passes(filters, network.labels, tests)


def inspection(network: NetworkInfo) -> dict[str, Any]:
    members = {
        member.id: {
            "Name": member.name,
            "EndpointID": member.link.id,
            "MacAddress": member.link.mac,
            "IPv4Address": f"{member.link.address}/{member.link.prefix_length}",
            "IPv6Address": "",
        }
        for member in network.members
    }
    subnets = [{"Subnet": network.subnet, "Gateway": network.gateway}] if network.subnet else []
    return {
        "Name": network.name,
        "Id": network.id,
        "Created": network.created.replace("+00:00", "Z"),
        "Scope": "local",
        "Driver": driver(network),
        "EnableIPv6": False,
        "IPAM": {"Driver": "default", "Options": {}, "Config": subnets},
        "Internal": network.is_internal,
        "Attachable": False,
        "Ingress": False,
        "ConfigFrom": {"Network": ""},
        "ConfigOnly": False,
        "Containers": members,
        "Options": {"com.docker.network.bridge.enable_icc": "false"} if network.name == "bridge" else {},
        "Labels": network.labels,
    }


def _addresses(link: Link) -> dict[str, Any]:
    return {
        "EndpointID": link.id,
        "Gateway": link.gateway,
        "IPAddress": link.address,
        "IPPrefixLen": link.prefix_length,
        "IPv6Gateway": "",
        "GlobalIPv6Address": "",
        "GlobalIPv6PrefixLen": 0,
        "MacAddress": link.mac,
    }


def endpoints(container: ContainerInfo) -> dict[str, Any]:
    """Returns `.NetworkSettings.Networks`, which the API's list of containers has too."""
    described = {}
    for link in container.links:
        asked = link.endpoint
        names = dict.fromkeys([container.name, *asked.aliases, container.id[:12], container.plan.hostname])
        described[asked.network] = {
            "IPAMConfig": {"IPv4Address": asked.address} if asked.address else None,
            "Links": None,
            "Aliases": [*asked.aliases] or None,
            "NetworkID": link.network_id,
            **_addresses(link),
            "DriverOpts": None,
            "DNSNames": None if asked.network in NETWORKS else [*filter(None, names)],
        }
    return described


def exposed_ports(container: ContainerInfo, request: RunRequest) -> dict[str, Any]:
    """Returns `.Config.ExposedPorts`."""
    published = (f"{port.inside}/tcp" for port in container.metadata.ports)
    names = {*container.plan.image.exposed, *request.networking.exposed, *published}
    return {name: {} for name in sorted(name if "/" in name else f"{name}/tcp" for name in names)}


def _bindings(ports: Sequence[Port], any_address: str) -> dict[str, Any]:
    bindings: dict[str, Any] = {}
    for port in ports:
        binding = {"HostIp": port.address or any_address, "HostPort": str(port.outside or "")}
        bindings.setdefault(f"{port.inside}/tcp", []).append(binding)
    return bindings


def host_config(request: RunRequest) -> dict[str, Any]:
    """Returns the fields of `.HostConfig` that are about networks."""
    networking = request.networking
    return {
        "NetworkMode": request.network,
        "PortBindings": _bindings(request.metadata.ports, any_address=""),
        "PublishAllPorts": networking.publishes_all,
        "Dns": [*networking.dns],
        "DnsOptions": [*networking.dns_options],
        "DnsSearch": [*networking.dns_search],
    }


def settings(container: ContainerInfo, request: RunRequest) -> dict[str, Any]:
    """Returns `.NetworkSettings`. As in Docker, its own addresses are those on the network `bridge`."""
    has_address = any(link.address for link in container.links)
    unpublished = dict.fromkeys(exposed_ports(container, request)) if has_address else {}
    on_bridge = (link for link in container.links if link.endpoint.network == "bridge")
    return {
        "Ports": unpublished | _bindings(container.ports, any_address="0.0.0.0"),
        **_addresses(next(on_bridge, Link(Endpoint("bridge")))),
        "Networks": endpoints(container),
    }
