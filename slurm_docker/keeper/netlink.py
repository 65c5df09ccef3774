"""The few requests of rtnetlink(7) that set up a network. pyroute2 has them too, but is larger than the keeper."""

import fcntl
import os
import socket
import struct
from ipaddress import IPv4Address, IPv4Network

# The numbers are those of linux/{netlink,rtnetlink,if_link,if_addr,neighbour,fib_rules}.h.
NEW_LINK, DELETE_LINK, GET_LINK, NEW_ADDRESS, NEW_ROUTE, DELETE_ROUTE = 16, 17, 18, 20, 24, 25
NEW_NEIGHBOUR, NEW_RULE, SET_NEIGHBOUR_TABLE = 28, 32, 67
REQUEST_WITH_ANSWER, REPLACE, CREATE = 0x5, 0x100, 0x400
LINK_MAC, LINK_NAME, LINK_MTU, LINK_MASTER, LINK_INFO, LINK_FAMILIES, LINK_NAMESPACE = 1, 3, 4, 10, 18, 26, 28
LINK_SENDING_QUEUES, LINK_RECEIVING_QUEUES = 31, 32
INFO_KIND, INFO_DATA, INFO_PORT_DATA = 1, 2, 5
VETH_PEER, PORT_ISOLATED, BRIDGE_SNOOPING = 1, 33, 23
IPV4_SETTINGS, FORWARDING, PROXY_ARP = 1, 1, 3
ADDRESS_LOCAL = 2
ROUTE_DESTINATION, ROUTE_GATEWAY, ROUTE_METRIC, ROUTE_UNICAST, ROUTE_PROHIBIT, ROUTE_STATIC = 1, 5, 6, 1, 8, 4
NEIGHBOUR_ADDRESS, NEIGHBOUR_MAC, NEIGHBOUR_PERMANENT = 1, 2, 0x80
TABLE_NAME, TABLE_SETTINGS, SETTINGS_LINK, SETTINGS_PROXY_DELAY = 1, 6, 1, 13
RULE_INTERFACE, RULE_PRIORITY, RULE_TO_TABLE = 3, 6, 1
MAIN_TABLE, LOOPBACK, IS_UP, ANSWER, GET_INDEX = 254, 1, 1, 2, 0x8933
HEADER = struct.Struct("=IHHII")
# The largest that slirp4netns takes. It is much faster with large packets.
MTU = 65520
# By default each end would have a queue for every CPU, in each direction.
OF_EACH_END: dict[int, "Value"] = {LINK_MTU: MTU, LINK_SENDING_QUEUES: 1, LINK_RECEIVING_QUEUES: 1}

Value = bytes | str | int | dict[int, "Value"]


def _encoded(value: Value) -> bytes:
    """A table stands for a list of attributes."""
    if isinstance(value, str):
        return value.encode() + b"\0"
    if isinstance(value, int):
        return struct.pack("=I", value)
    if isinstance(value, bytes):
        return value
    encoded = b""
    for kind, part in value.items():
        data = _encoded(part)
        encoded += struct.pack("=HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)
    return encoded


def _link(index: int, is_up: bool | None = None) -> bytes:
    return struct.pack("=4xiII", index, bool(is_up), is_up is not None)


def _route(prefix_length: int, table: int, kind: int) -> bytes:
    return struct.pack("=BBxxBBxB4x", socket.AF_INET, prefix_length, table, ROUTE_STATIC, kind)


def mac_of(address: IPv4Address) -> bytes:
    """An address always has the same MAC, so what its neighbours remember stays right when it is used again."""
    return b"\x02\x42" + address.packed


class Netlink:
    """A socket acts on the namespace in which it was made, wherever it is used. Links are known by their index."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)

    def _ask(self, kind: int, flags: int, head: bytes, attributes: dict[int, Value]) -> None:
        body = head + _encoded(attributes)
        self.socket.send(HEADER.pack(HEADER.size + len(body), kind, REQUEST_WITH_ANSWER | flags, 0, 0) + body)
        while HEADER.unpack_from(answer := self.socket.recv(8192))[1] != ANSWER:
            pass
        if error := -struct.unpack_from("=i", answer, HEADER.size)[0]:
            raise OSError(error, os.strerror(error))

    def index_of(self, name: str) -> int:
        answer = fcntl.ioctl(self.socket, GET_INDEX, struct.pack("40s", name.encode()))
        return int(struct.unpack_from("i", answer, 16)[0])

    def add_bridge(self, index: int, mac: bytes) -> None:
        info: Value = {INFO_KIND: "bridge", INFO_DATA: {BRIDGE_SNOOPING: b"\0"}}
        attributes: dict[int, Value] = {LINK_NAME: f"br{index}", LINK_MAC: mac, LINK_MTU: MTU, LINK_INFO: info}
        self._ask(NEW_LINK, CREATE, _link(index, is_up=True), attributes)

    def add_pair(self, index: int, bridge: int, namespace: int, name: str, mac: bytes) -> None:
        """Adds a veth pair from a bridge into a namespace, where its end has this name and MAC, and the next index."""
        peer = _link(index + 1) + _encoded({LINK_NAME: name, LINK_MAC: mac, LINK_NAMESPACE: namespace, **OF_EACH_END})
        info: Value = {INFO_KIND: "veth", INFO_DATA: {VETH_PEER: peer}}
        attributes = {LINK_NAME: f"veth{index}", LINK_MASTER: bridge, LINK_INFO: info, **OF_EACH_END}
        self._ask(NEW_LINK, CREATE, _link(index, is_up=True), attributes)

    def isolate(self, index: int) -> None:
        """Keeps a bridge's port from all others that are isolated."""
        self._ask(NEW_LINK, 0, _link(index), {LINK_INFO: {INFO_PORT_DATA: {PORT_ISOLATED: b"\1"}}})

    def set_up(self, index: int, is_up: bool = True) -> None:
        self._ask(NEW_LINK, 0, _link(index, is_up), {})

    def settle(self, index: int) -> None:
        """The kernel reacts to a link's carrier some time later, unless it is asked about that link."""
        self._ask(GET_LINK, 0, _link(index), {})

    def delete_link(self, index: int) -> None:
        self._ask(DELETE_LINK, 0, _link(index), {})

    def set_forwarding(self, index: int, is_on: bool) -> None:
        """Says whether packets that arrive on this link may go on to another."""
        self._ask(NEW_LINK, 0, _link(index), {LINK_FAMILIES: {socket.AF_INET: {IPV4_SETTINGS: {FORWARDING: is_on}}}})

    def answer_for_others(self, index: int) -> None:
        """Has ARP requests on this link answered at once for the addresses that lie behind other links."""
        self._ask(NEW_LINK, 0, _link(index), {LINK_FAMILIES: {socket.AF_INET: {IPV4_SETTINGS: {PROXY_ARP: True}}}})
        settings: Value = {SETTINGS_LINK: index, SETTINGS_PROXY_DELAY: bytes(8)}
        head = struct.pack("=B3x", socket.AF_INET)
        self._ask(SET_NEIGHBOUR_TABLE, 0, head, {TABLE_NAME: "arp_cache", TABLE_SETTINGS: settings})

    def add_address(self, index: int, address: IPv4Address, prefix_length: int) -> None:
        head = struct.pack("=BBxxI", socket.AF_INET, prefix_length, index)
        self._ask(NEW_ADDRESS, CREATE, head, {ADDRESS_LOCAL: address.packed})

    def add_neighbour(self, index: int, address: IPv4Address) -> None:
        """A node remembers only about 1000 learned neighbours, in all of its namespaces. These don't count."""
        head = struct.pack("=B3xiHxx", socket.AF_INET, index, NEIGHBOUR_PERMANENT)
        attributes: dict[int, Value] = {NEIGHBOUR_ADDRESS: address.packed, NEIGHBOUR_MAC: mac_of(address)}
        self._ask(NEW_NEIGHBOUR, CREATE | REPLACE, head, attributes)

    def add_route(self, to: IPv4Network, gateway: IPv4Address, metric: int) -> None:
        attributes: dict[int, Value] = {ROUTE_DESTINATION: to[0].packed, ROUTE_GATEWAY: gateway.packed}
        attributes[ROUTE_METRIC] = metric
        self._ask(NEW_ROUTE, CREATE, _route(to.prefixlen, MAIN_TABLE, ROUTE_UNICAST), attributes)

    def prohibit(self, to: IPv4Network, table: int, is_on: bool = True) -> None:
        kind, flags = (NEW_ROUTE, CREATE | REPLACE) if is_on else (DELETE_ROUTE, 0)
        self._ask(kind, flags, _route(to.prefixlen, table, ROUTE_PROHIBIT), {ROUTE_DESTINATION: to[0].packed})

    def add_rule(self, priority: int, table: int, arriving_on: str = "") -> None:
        attributes: dict[int, Value] = {RULE_PRIORITY: priority}
        if arriving_on:
            attributes[RULE_INTERFACE] = arriving_on
        self._ask(NEW_RULE, CREATE, struct.pack("=B3xBxxB4x", socket.AF_INET, table, RULE_TO_TABLE), attributes)
