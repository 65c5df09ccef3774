"""The values of the flags of `run` about networks and ports."""

import re
from collections.abc import Sequence

from ..common.errors import SdockerError, tell
from ..common.frozen import replace
from ..common.units import parse_ranges
from ..plan.networks import MAX_PORTS
from ..wire.values import Endpoint, Networking, Port
from .options import Options

PORTS = r"([0-9]{1,5}(?:-[0-9]{1,5})?)"
PUBLISH = rf"(?:(?:([0-9]+(?:\.[0-9]+){{3}})?|\[([0-9a-fA-F:]+)\]):(?=.*:))?(?:{PORTS}?:)?{PORTS}(?:/(\w+))?"


def _pairs(outside_range: str | None, inside_range: str) -> list[tuple[int, int]]:
    """Returns each port of the node's, or 0 for any, with the container's."""
    inside = parse_ranges(inside_range)
    outside = parse_ranges(outside_range) if outside_range else (0,) * len(inside)
    if min(inside) < 1 or max(*inside, *outside) > 65535:
        raise ValueError
    return list(zip(outside, inside, strict=True))


def _ports(text: str) -> list[Port]:
    match = re.fullmatch(PUBLISH, text)
    try:
        if not match:
            raise ValueError
        pairs = _pairs(match[3], match[4])
    except ValueError:
        hint = "write 8888:8888; a port is at most 65535, and two ranges must be as long"
        raise SdockerError(f"-p {text}: not [IP:][PORT:]PORT", hint) from None
    if match[5] not in (None, "tcp"):
        raise SdockerError(
            f"-p {text}: only TCP can be published", "use --network host, where every port is the node's"
        )
    return [Port(match[1] or match[2] or "", *pair) for pair in pairs]


def ports(texts: Sequence[str], network: str) -> tuple[Port, ...]:
    wanted = tuple(dict.fromkeys(port for text in texts for port in _ports(text)))
    if len(wanted) > MAX_PORTS:
        raise SdockerError(f"-p names {len(wanted)} ports, and the limit is {MAX_PORTS}", "use --network host")
    if network == "host" and any(port.outside != port.inside or port.address for port in wanted):
        tell("warning: as in Docker, -p does nothing with --network host: the command listens on the node itself")
    return () if network == "host" else wanted


def _exposed(text: str) -> list[str]:
    if match := re.fullmatch(rf"{PORTS}(?:/(tcp|udp|sctp))?", text):
        first, _, last = match[1].partition("-")
        if 0 < int(first) <= int(last or first) < 2**16:
            return [f"{number}/{match[2] or 'tcp'}" for number in parse_ranges(match[1])]
    raise SdockerError(f"--expose {text}: not a port", "write 80, 8000-8009 or 53/udp")


def _endpoint(text: str) -> Endpoint:
    """Reads a network's name, or Docker's long form: name=NETWORK,alias=NAME,ip=ADDRESS."""
    given: dict[str, list[str]] = {"name": [], "alias": [], "ip": []}
    for key, _, value in (part.partition("=") for part in (text.split(",") if "=" in text else [f"name={text}"])):
        if key not in given:
            raise SdockerError(f"--network {text}: {key} is not supported", "the keys are name, alias and ip")
        given[key].append(value)
    if len(given["name"]) != 1 or len(given["ip"]) > 1:
        raise SdockerError(f"--network {text}: not one name and at most one ip", "write name=NETWORK,alias=NAME")
    name = given["name"][0]
    return Endpoint("bridge" if name == "default" else name, tuple(given["alias"]), "".join(given["ip"]))


def read(options: Options, usual: str) -> tuple[str, Networking]:
    """Returns a request's `network` and `networking`. `usual` is the network if no flag implies another."""
    if "--publish" in options or options.on("--publish-all"):
        usual = "bridge"
    first, *rest = map(_endpoint, [*filter(None, options.all("--network"))] or [usual])
    # As in Docker, these two flags are about the first network.
    aliases = (*first.aliases, *options.all("--network-alias"))
    first = replace(first, aliases=aliases, address=options.last("--ip", first.address))
    is_plain = not (rest or first.aliases or first.address)
    return first.network, Networking(
        endpoints=None if is_plain else (first, *rest),
        dns=tuple(options.all("--dns")),
        dns_search=tuple(options.all("--dns-search")),
        dns_options=tuple(options.all("--dns-option")),
        exposed=tuple(dict.fromkeys(name for text in options.all("--expose") for name in _exposed(text))),
        publishes_all=options.on("--publish-all"),
    )
