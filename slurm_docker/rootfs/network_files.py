"""The text of a container's /etc/hostname, /etc/hosts and /etc/resolv.conf."""

import contextlib
import os
from collections.abc import Iterator

from ..plan.model import Plan
from ..plan.networks import NAME_SERVER
from ..wire.config import NETWORKS
from ..wire.values import Networking

LOCAL_HOSTS = ("127.0.0.1\tlocalhost", "::1\tlocalhost ip6-localhost ip6-loopback")


def nodes_text(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""


def rows(text: str) -> Iterator[list[str]]:
    """Yields the words of each line of a hosts file or a resolv.conf that says something."""
    for line in text.splitlines():
        if len(words := line.partition("#")[0].split()) > 1:
            yield words


def is_reachable_from_bridge(address: str) -> bool:
    return ":" not in address and not address.startswith("127.")


def hosts(plan: Plan, name: str, nodes: str) -> str:
    """Returns /etc/hosts for a container that is called `name`. `nodes` is the text of the node's."""
    given = [(address, host) for host, address in plan.extra_hosts]
    if plan.hostname or plan.network != "host":
        given.append((plan.address or "127.0.1.1", name))
    lines = [f"{address}\t{host}" for address, host in given]
    if plan.network != "host":
        lines = [*LOCAL_HOSTS, *lines]
    # Many clusters name their nodes only in this file, so `bridge` gets it too. The container's own names win.
    # On the job's own networks it would hide containers' names, so there the keeper's name server reads it.
    taken = {host for _, host in given}
    for address, *known in rows(nodes):
        names = [word for word in known if word not in taken]
        if names and (plan.network == "host" or (plan.network == "bridge" and is_reachable_from_bridge(address))):
            lines.append(f"{address}\t{' '.join(names)}")
    return "".join(f"{line}\n" for line in lines)


def resolver(network: str, asked: Networking, nodes: str) -> str:
    """Returns /etc/resolv.conf, given the node's. On a bridge, the keeper stands in for the node's servers."""
    if network == "host" and not (asked.dns or asked.dns_search or asked.dns_options):
        return nodes
    servers = []
    domains = []
    options = []
    for key, *values in rows("" if network == "none" else nodes):
        if key == "nameserver":
            servers.append(values[0])
        elif key in ("search", "domain"):
            domains = values
        elif key == "options":
            options += values
    if asked.dns and network in NETWORKS:
        servers = [*asked.dns]
    elif network not in ("host", "none"):
        servers = [NAME_SERVER]
    if asked.dns_search:
        domains = [domain for domain in asked.dns_search if domain != "."]
    options = [*asked.dns_options] or options
    if network not in NETWORKS and not any(option.startswith("ndots:") for option in asked.dns_options):
        # A container's name must be tried before the same name in one of the site's domains. The last option holds.
        options.append("ndots:0")
    lines = [["nameserver", server] for server in servers] + [["search", *domains], ["options", *options]]
    return "".join(f"{' '.join(words)}\n" for words in lines if len(words) > 1)


def texts(plan: Plan) -> dict[str, str]:
    """Returns the three files by their names in /etc."""
    name = plan.hostname or os.uname().nodename
    nodes_hosts = nodes_text("/etc/hosts")
    is_nodes = plan.network == "host" and not plan.hostname and not plan.extra_hosts
    return {
        "hostname": f"{name}\n",
        "hosts": nodes_hosts if is_nodes else hosts(plan, name, nodes_hosts),
        "resolv.conf": resolver(plan.network, plan.networking, nodes_text("/etc/resolv.conf")),
    }
