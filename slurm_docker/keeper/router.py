"""The network namespace in which a job's networks meet, and the containers' links to it.

Each network is a Linux bridge there, and a container has a veth pair to each of its own. The namespaces belong to the
job's user namespace, where no command has a capability, so a container can change neither its address nor its routes.
Nothing here needs a firewall: slirp4netns takes packets from any address, and a routing rule parts the networks.
"""

import contextlib
import errno
import itertools
import os
import re
import socket
import subprocess
import time
from ipaddress import IPv4Address, IPv4Network

from ..common import forks, kernel, syscalls
from ..launcher import PROGRAM
from ..plan.networks import NAME_SERVER
from ..wire import protocol, shim_protocol
from . import netlink, uplink
from .netlink import Netlink

# It has a prohibiting route for each network, and holds for whatever comes from a container.
BARRIERS = 100
# How long an ended container's last data may take to leave.
FLUSH_SECONDS = 2
MAX_CONNECTIONS = 128


def _make_namespace(users: int) -> forks.Answer:
    syscalls.enter_namespace(users, syscalls.USER_NAMESPACE)
    syscalls.unshare(syscalls.NETWORK_NAMESPACE)
    with contextlib.suppress(OSError):
        kernel.write("/proc/sys/net/ipv6/conf/default/disable_ipv6", b"1")
    links = Netlink(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).detach())
    links.set_up(netlink.LOOPBACK)
    links.add_address(netlink.LOOPBACK, IPv4Address(NAME_SERVER), 32)
    links.add_rule(1, netlink.MAIN_TABLE, arriving_on="lo")
    links.add_rule(2, netlink.MAIN_TABLE, arriving_on=uplink.INTERFACE)
    links.add_rule(3, BARRIERS)
    links.prohibit(uplink.RESOLVER, BARRIERS)
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind((NAME_SERVER, 53))
    streams = socket.create_server((NAME_SERVER, 53), backlog=MAX_CONNECTIONS)
    sockets = (links.socket, datagrams, streams)
    return forks.Answer(fds=[os.open("/proc/self/ns/net", os.O_RDONLY), *(each.detach() for each in sockets)])


class Inside:
    """A container's network namespace. The descriptor `namespace` stays the container's."""

    def __init__(self, namespace: int, links: int, *counters: int) -> None:
        self.namespace = namespace
        self.links = Netlink(links)
        self._counters = counters
        # The name of each of its links, by the index of the other end.
        self.names: dict[int, str] = {}

    def _has_connections(self) -> bool:
        return any(re.search(rb"TCP6?: inuse [1-9]", os.pread(fd, 4096, 0)) for fd in self._counters)

    def flush(self) -> None:
        """A command may end as soon as it has written to a socket. This waits until the kernel has sent that."""
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._has_connections() and time.monotonic() < deadline:
            time.sleep(0.002)

    def close(self) -> None:
        self.links.socket.close()
        for fd in self._counters:
            os.close(fd)


class Visitor:
    """The shim's process that enters containers' namespaces for us. See launcher/network.c."""

    def __init__(self, users: int, router: int) -> None:
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            argv = [PROGRAM, "network", str(users), str(router)]
            self.process = subprocess.Popen(argv, stdin=theirs.fileno(), pass_fds=(users, router), env={})

    def visit(self, namespace: int) -> Inside:
        shim_protocol.say(self._line, shim_protocol.NAMESPACE, fd=namespace)
        answers = [socket.recv_fds(self._line, shim_protocol.WORD.size, 1) for _ in range(3)]
        fds = [fd for answer in answers for fd in answer[1]]
        for fd in fds:
            os.set_inheritable(fd, False)
        # A node without IPv6 lacks the last.
        for word, given, _, _ in answers[:2]:
            if not given:
                protocol.close_all(fds)
                error = (shim_protocol.WORD.unpack(word)[1] or errno.EMFILE) if word else errno.EPIPE
                raise OSError(error, os.strerror(error))
        return Inside(namespace, *fds)

    def close(self) -> None:
        self._line.close()
        self.process.wait()


class Router:
    """Only one thread at a time may use it."""

    def __init__(self, users: int) -> None:
        def make() -> forks.Answer:
            with forks.doing("make a network namespace", uplink.WITHOUT):
                return _make_namespace(users)

        self._users = users
        self._namespace, links, datagrams, streams = forks.call(make, users).fds
        self._links = Netlink(links)
        self.name_sockets = socket.socket(fileno=datagrams), socket.socket(fileno=streams)
        self._uplink: uplink.Uplink | None = None
        self._visitor = Visitor(users, self._namespace)
        # A pair takes two. The lower ones are left for the kernel to choose from.
        self._indices = itertools.count(1000, 2)

    def enter(self, namespace: int) -> Inside:
        if self._visitor.process.poll() is not None:
            self._visitor.close()
            self._visitor = Visitor(self._users, self._namespace)
        return self._visitor.visit(namespace)

    def lead_out(self) -> None:
        """Starts slirp4netns, unless it runs."""
        if self._uplink and not self._uplink.has_ended():
            return
        self._close_uplink()
        self._uplink = uplink.Uplink(self._users, self._namespace)
        index = self._links.index_of(uplink.INTERFACE)
        self._links.set_forwarding(index, True)
        self._links.answer_for_others(index)

    def add_bridge(self, subnet: IPv4Network, gateway: IPv4Address, is_internal: bool) -> int:
        index = next(self._indices)
        self._links.prohibit(subnet, BARRIERS)
        self._links.add_bridge(index, netlink.mac_of(gateway))
        self._links.set_forwarding(index, not is_internal)
        self._links.add_address(index, gateway, subnet.prefixlen)
        return index

    def remove_bridge(self, index: int, subnet: IPv4Network) -> None:
        self._links.delete_link(index)
        self._links.prohibit(subnet, BARRIERS, is_on=False)

    def plug(self, inside: Inside, bridge: int, address: IPv4Address, prefix_length: int, is_isolated: bool) -> int:
        """Links a container to a bridge. Returns the index of the router's end."""
        index = next(self._indices)
        name = next(f"eth{number}" for number in itertools.count() if f"eth{number}" not in inside.names.values())
        self._links.add_pair(index, bridge, inside.namespace, name, netlink.mac_of(address))
        inside.names[index] = name
        if is_isolated:
            self._links.isolate(index)
        self._links.add_neighbour(bridge, address)
        inside.links.add_address(index + 1, address, prefix_length)
        inside.links.set_up(index + 1)
        inside.links.settle(index + 1)
        self._links.settle(index)
        self._links.settle(bridge)
        return index

    def add_gateway(self, inside: Inside, index: int, gateway: IPv4Address, is_internal: bool) -> None:
        """A container leaves by the oldest of its links that leads out. An internal one leads only to the names."""
        inside.links.add_neighbour(index + 1, gateway)
        inside.links.add_route(IPv4Network(NAME_SERVER if is_internal else "0.0.0.0/0"), gateway, metric=index)

    def unplug(self, inside: Inside, index: int, has_ended: bool) -> None:
        """Deleting a link takes long, so an ended container's is left to go with its namespace."""
        if has_ended:
            self._links.set_up(index, is_up=False)
        else:
            self._links.delete_link(index)
        del inside.names[index]

    def _close_uplink(self) -> None:
        if self._uplink:
            self._uplink.close()
            self._uplink = None

    def close(self) -> None:
        self._close_uplink()
        self._visitor.close()
