"""What a request asks of networks, and the checks of that which need no keeper."""

import re
import socket

from ..common.errors import SdockerError
from ..wire.config import NETWORKS, Config
from ..wire.run import RunRequest
from ..wire.values import Endpoint, Image, Networking, Port

# These addresses are reserved for documentation, so they hide no host of the site's.
UPLINK_SUBNET, NAME_SERVER = "203.0.113.0/24", "203.0.113.53"
# Before a container's name, this asks for that container's network.
OF_CONTAINER = "container:"
MAX_PORTS = 256


def is_bridged(network: str) -> bool:
    return network not in ("host", "none") and not network.startswith(OF_CONTAINER)


def endpoints(request: RunRequest) -> tuple[Endpoint, ...]:
    if request.networking.endpoints is not None:
        return request.networking.endpoints
    return () if request.network.startswith(OF_CONTAINER) else (Endpoint(request.network),)


def uses_own(request: RunRequest) -> bool:
    """Whether it names a network or a container of the job's, which only a lasting keeper knows."""
    return request.network not in NETWORKS or any(each.network not in NETWORKS for each in endpoints(request))


def ports(request: RunRequest, image: Image) -> tuple[Port, ...]:
    """Returns the ports to publish: those of -p, and with -P the other exposed ones of TCP."""
    asked = request.metadata.ports
    if not request.networking.publishes_all or request.network == "host":
        return asked
    exposed = (re.fullmatch(r"([0-9]{1,5})(/tcp)?", text) for text in (*image.exposed, *request.networking.exposed))
    numbers = {int(match[1]) for match in exposed if match} - {port.inside for port in asked}
    asked += tuple(Port("", 0, number) for number in sorted(numbers) if 0 < number < 2**16)
    if len(asked) > MAX_PORTS:
        raise SdockerError(f"-P would publish {len(asked)} ports, and the limit is {MAX_PORTS}", "name some with -p")
    return asked


def check_allowed(network: str, config: Config) -> None:
    """The job's own networks are bridges, and are allowed if `bridge` is."""
    if (network if network in NETWORKS else "bridge") not in config.networks.allow:
        raise SdockerError(
            f"this site's policy does not allow the network {network[:200]!r}",
            f"it allows: {', '.join(config.networks.allow)}",
        )


def check_endpoint(endpoint: Endpoint) -> None:
    if endpoint.network in NETWORKS and (endpoint.aliases or endpoint.address):
        raise SdockerError(
            f"aliases and addresses are only for a network of the job's own, not for {endpoint.network}",
            "make one with `sdocker network create NAME`",
        )
    for alias in endpoint.aliases:
        if not re.fullmatch(r"[!-~]{1,253}", alias):
            raise SdockerError(f"{alias[:80]!r} is not an alias", "use up to 253 letters, digits and _.-")


def _check_resolver(networking: Networking) -> None:
    for server in networking.dns:
        try:
            socket.inet_pton(socket.AF_INET6 if ":" in server else socket.AF_INET, server)
        except (OSError, UnicodeError):
            raise SdockerError(
                f"--dns {server[:80]!r} is not an address", "write an IP address, with no port"
            ) from None
    for word in (*networking.dns_search, *networking.dns_options):
        if not re.fullmatch(r"[!-~]{1,253}", word):
            raise SdockerError(f"{word[:80]!r} can't go into resolv.conf", "give each domain or option by itself")


def check(request: RunRequest, config: Config) -> None:
    wanted = endpoints(request)
    publishes = request.metadata.ports or request.networking.publishes_all
    if publishes and not config.networks.publish:
        raise SdockerError("this site's policy does not allow -p", "leave it out to listen on the node's own network")
    _check_resolver(request.networking)
    if request.network.startswith(OF_CONTAINER):
        if publishes or wanted or request.extra_hosts or request.networking.dns:
            raise SdockerError(
                f"conflicting options: --network {request.network[:200]} with ports, hosts, servers or other networks",
                "give those to the other container",
            )
        return
    check_allowed(request.network, config)
    names = [each.network for each in wanted]
    for endpoint in wanted:
        check_allowed(endpoint.network, config)
        check_endpoint(endpoint)
        if names.count(endpoint.network) > 1:
            raise SdockerError(f"the network {endpoint.network[:200]} is given twice", "give it once")
    if len({request.network, *names}) > 1 and not all(map(is_bridged, (request.network, *names))):
        raise SdockerError("conflicting options: host and none go with no other network", "give only one --network")
