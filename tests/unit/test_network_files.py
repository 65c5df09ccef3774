"""/etc/hosts and /etc/resolv.conf for each kind of network."""

from types import SimpleNamespace

import pytest

from slurm_docker.rootfs import network_files

NODES_HOSTS = "127.0.0.1 localhost\n10.0.0.1 n1 n1-ib # own\n10.0.0.2 db\n\nfd00::2 six\n"


@pytest.mark.parametrize(
    ("network", "wanted"),
    [
        ("host", {"localhost": "127.0.0.1", "n1": "10.0.0.1", "n1-ib": "10.0.0.1", "six": "fd00::2"}),
        ("bridge", {"localhost": "127.0.0.1 ::1", "n1": "203.0.113.100", "n1-ib": "10.0.0.1", "six": ""}),
        ("none", {"localhost": "127.0.0.1 ::1", "n1": "127.0.1.1", "n1-ib": "", "six": ""}),
    ],
)
def test_hosts_has_what_the_network_reaches_and_a_given_name_wins(network, wanted):
    plan = SimpleNamespace(network=network, hostname="", extra_hosts=(("db", "10.9.9.9"),))
    rows = [line.split() for line in network_files.hosts(plan, "n1", NODES_HOSTS).splitlines()]
    wanted |= {"db": "10.9.9.9"}
    assert {name: " ".join(row[0] for row in rows if name in row) for name in wanted} == wanted


def test_a_bridge_keeps_the_nodes_domains_and_spare_servers():
    nodes = "# made\nnameserver 127.0.0.53\nnameserver 127.0.0.1\nnameserver 10.0.0.9\nsearch a b\noptions ndots:2\n"
    wanted = ["nameserver 203.0.113.3", "nameserver 10.0.0.9", "search a b", "options ndots:2"]
    assert network_files.resolver("bridge", nodes).splitlines() == wanted
    assert (network_files.resolver("host", nodes), network_files.resolver("none", nodes)) == (nodes, "")
