"""/etc/hosts and /etc/resolv.conf for each kind of network."""

from types import SimpleNamespace

import pytest

from slurm_docker.rootfs import network_files
from slurm_docker.wire.values import Networking

NODES_HOSTS = "127.0.0.1 localhost\n10.0.0.1 n1 n1-ib # own\n10.0.0.2 db\n\nfd00::2 six\n"
NODES_RESOLVER = "# made\nnameserver 127.0.0.53\nnameserver 10.0.0.9\nsearch a b\noptions ndots:2\n"
KEEPERS = "nameserver 203.0.113.53"
ASKED = Networking(dns=("10.1.1.1",), dns_search=("c",), dns_options=("rotate",))


@pytest.mark.parametrize(
    ("network", "address", "wanted"),
    [
        ("host", "", {"localhost": "127.0.0.1", "n1": "10.0.0.1", "n1-ib": "10.0.0.1", "six": "fd00::2"}),
        ("bridge", "198.18.0.2", {"localhost": "127.0.0.1 ::1", "n1": "198.18.0.2", "n1-ib": "10.0.0.1", "six": ""}),
        ("own", "198.18.4.2", {"localhost": "127.0.0.1 ::1", "n1": "198.18.4.2", "n1-ib": "", "six": ""}),
        ("none", "", {"localhost": "127.0.0.1 ::1", "n1": "127.0.1.1", "n1-ib": "", "six": ""}),
    ],
)
def test_hosts_has_what_the_network_reaches_and_a_given_name_wins(network, address, wanted):
    plan = SimpleNamespace(network=network, address=address, hostname="", extra_hosts=(("db", "10.9.9.9"),))
    rows = [line.split() for line in network_files.hosts(plan, "n1", NODES_HOSTS).splitlines()]
    wanted |= {"db": "10.9.9.9"}
    assert {name: " ".join(row[0] for row in rows if name in row) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("network", "asked", "wanted"),
    [
        ("host", Networking(), NODES_RESOLVER.splitlines()),
        ("none", Networking(), []),
        ("bridge", Networking(), [KEEPERS, "search a b", "options ndots:2"]),
        ("own", Networking(), [KEEPERS, "search a b", "options ndots:2 ndots:0"]),
        ("host", Networking(dns_search=(".",)), ["nameserver 127.0.0.53", "nameserver 10.0.0.9", "options ndots:2"]),
        ("bridge", ASKED, ["nameserver 10.1.1.1", "search c", "options rotate"]),
        ("own", ASKED, [KEEPERS, "search c", "options rotate ndots:0"]),
        ("own", Networking(dns_options=("ndots:3",)), [KEEPERS, "search a b", "options ndots:3"]),
    ],
)
def test_the_resolver_has_the_nodes_settings_unless_others_are_asked_for(network, asked, wanted):
    assert network_files.resolver(network, asked, NODES_RESOLVER).splitlines() == wanted
