"""Chooses and checks the addresses of a job's networks."""

import itertools
from collections.abc import Collection, Container
from ipaddress import IPv4Address, IPv4Network

from ..common.errors import SdockerError
from ..plan.networks import UPLINK_SUBNET

RESERVED = [*map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", UPLINK_SUBNET))]


def choose(pool: str, taken: Collection[IPv4Network]) -> IPv4Network:
    """The first are as large as a Linux bridge can be. The later ones are small, so that there can be many."""
    first, second = IPv4Network(pool).subnets()
    known = {*taken}
    for subnet in itertools.chain(first.subnets(new_prefix=22), second.subnets(new_prefix=26)):
        if subnet not in known and not any(map(subnet.overlaps, (*RESERVED, *known))):
            return subnet
    raise SdockerError(f"all the subnets of {pool} are in use", "run `sdocker network prune`, or give a --subnet")


def checked(text: str, taken: Collection[IPv4Network]) -> IPv4Network:
    try:
        subnet = IPv4Network(text)
    except ValueError:
        raise SdockerError(f"invalid subnet {text[:80]!r}", "write an IPv4 network, such as 10.5.0.0/24") from None
    if subnet.prefixlen > 30:
        raise SdockerError(f"the subnet {subnet} has no room for a container", "take one of /30 or larger")
    for other in (*RESERVED, *taken):
        if subnet.overlaps(other):
            raise SdockerError(f"the subnet {subnet} overlaps with {other}", "choose another, or leave --subnet out")
    return subnet


def address(subnet: IPv4Network, wanted: str, taken: Container[IPv4Address]) -> IPv4Address:
    """Returns the address that is wanted, or else the lowest that is free."""
    if not wanted:
        for found in subnet.hosts():
            if found not in taken:
                return found
        raise SdockerError(f"no address of {subnet} is free", "stop some containers, or use a larger --subnet")
    try:
        found = IPv4Address(wanted)
    except ValueError:
        raise SdockerError(f"{wanted[:80]!r} is not an IPv4 address", f"write one of {subnet}") from None
    if not subnet[0] < found < subnet[-1]:
        raise SdockerError(f"{found} is not an address of the network", f"write one of {subnet}")
    if found in taken:
        raise SdockerError(f"Address already in use: {found}", "choose another, or leave it out")
    return found
