"""The text of a container's /etc/hostname, /etc/hosts and /etc/resolv.conf."""

import contextlib
import os

from ..plan.model import BRIDGE_ADDRESS, BRIDGE_GATEWAY, BRIDGE_NAME_SERVER, Plan

LOCAL_HOSTS = ("127.0.0.1\tlocalhost", "::1\tlocalhost ip6-localhost ip6-loopback")


def _nodes_text(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""


def _is_reachable_from_bridge(address: str) -> bool:
    return ":" not in address and not address.startswith("127.")


def hosts(plan: Plan, name: str, nodes: str) -> str:
    """Returns /etc/hosts for a container that is called `name`. `nodes` is the text of the node's."""
    given = [(BRIDGE_GATEWAY if address == "host-gateway" else address, host) for host, address in plan.extra_hosts]
    if plan.hostname or plan.network != "host":
        given.append((BRIDGE_ADDRESS if plan.network == "bridge" else "127.0.1.1", name))
    lines = [f"{address}\t{host}" for address, host in given]
    if plan.network != "host":
        lines = [*LOCAL_HOSTS, *lines]
    # Many clusters name their nodes only in this file, so a bridge gets it too. The container's own names win.
    taken = {host for _, host in given}
    for words in (line.partition("#")[0].split() for line in nodes.splitlines()):
        names = [word for word in words[1:] if word not in taken]
        if names and (plan.network == "host" or (plan.network == "bridge" and _is_reachable_from_bridge(words[0]))):
            lines.append(f"{words[0]}\t{' '.join(names)}")
    return "".join(f"{line}\n" for line in lines)


def resolver(network: str, nodes: str) -> str:
    """Returns /etc/resolv.conf, given the node's. slirp4netns stands in for the node's first server."""
    if network == "host":
        return nodes
    if network == "none":
        return ""
    rows = [words for words in map(str.split, nodes.splitlines()) if len(words) > 1]
    spares = [words for words in rows if words[0] == "nameserver"][1:]
    kept = [words for words in spares if _is_reachable_from_bridge(words[1])]
    kept += [words for words in rows if words[0] in ("search", "domain", "options")]
    return "".join(f"{' '.join(words)}\n" for words in (["nameserver", BRIDGE_NAME_SERVER], *kept))


def texts(plan: Plan) -> dict[str, str]:
    """Returns the three files by their names in /etc."""
    name, nodes_hosts = plan.hostname or os.uname().nodename, _nodes_text("/etc/hosts")
    is_nodes = plan.network == "host" and not plan.hostname and not plan.extra_hosts
    return {
        "hostname": f"{name}\n",
        "hosts": nodes_hosts if is_nodes else hosts(plan, name, nodes_hosts),
        "resolv.conf": resolver(plan.network, _nodes_text("/etc/resolv.conf")),
    }
