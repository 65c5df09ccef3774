"""Subnets, the flags about networks, and the name server's messages."""

import random
import socket
import struct
from ipaddress import IPv4Address, IPv4Network

import pytest

from slurm_docker.cli import flags, network_flags
from slurm_docker.cli.options import parse
from slurm_docker.common.errors import SdockerError
from slurm_docker.keeper import name_server, subnets
from slurm_docker.plan import networks
from slurm_docker.wire.config import Config
from slurm_docker.wire.run import RunRequest
from slurm_docker.wire.values import Endpoint, Image, Metadata, Port


def request_of(line):
    options, _ = parse(flags.RUN, [*line.split(), "image"], "run")
    network, networking = network_flags.read(options, usual="host")
    metadata = Metadata(ports=network_flags.ports(options.all("--publish"), network))
    request = RunRequest("image", network=network, networking=networking, metadata=metadata)
    networks.check(request, Config())
    return request


def query(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b"."))
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!xHH", kind, 1)


def test_the_default_pool_has_a_full_bridge_and_a_thousand_networks():
    taken = [IPv4Network("198.18.5.0/24")]
    for _ in range(1001):
        taken.append(subnets.choose(Config().engine.subnet, taken))
    assert [*map(str, taken[1:3])] == ["198.18.0.0/22", "198.18.8.0/22"]
    ordered = sorted(taken)
    assert all(ordered[at][-1] < ordered[at + 1][0] for at in range(len(taken) - 1))


@pytest.mark.parametrize("text", ["x", "10.0.0.1/24", "10.0.0.0/31", "127.0.0.0/24", "203.0.0.0/16", "fd00::/64"])
def test_a_subnet_that_cannot_work_is_refused(text):
    with pytest.raises(SdockerError, match="subnet"):
        subnets.checked(text, [])


@pytest.mark.parametrize("wanted", ["", "10.0.0.0", "10.0.0.1", "10.0.0.3", "10.0.1.2", "x"])
def test_only_a_free_address_of_the_subnet_is_given(wanted):
    subnet, first, second = IPv4Network("10.0.0.0/30"), IPv4Address("10.0.0.1"), IPv4Address("10.0.0.2")
    assert subnets.address(subnet, "", [first]) == subnets.address(subnet, "10.0.0.2", []) == second
    with pytest.raises(SdockerError):
        subnets.address(subnet, wanted, [first, second])


def test_aliases_and_an_address_go_to_the_first_network():
    request = request_of("--network name=a,alias=x --network b --network-alias y --ip 10.0.0.5")
    assert networks.endpoints(request) == (Endpoint("a", ("x", "y"), "10.0.0.5"), Endpoint("b"))
    assert request.network == "a" and networks.uses_own(request) and not networks.uses_own(request_of("-p 80"))


def test_all_exposed_ports_of_tcp_are_published_once():
    request = request_of("-P -p 8080:80 --expose 81-82 --expose 53/udp")
    found = networks.ports(request, Image("", "", exposed=("80/tcp", "82/tcp", "90", "70000/tcp", "x")))
    assert found == (Port("", 8080, 80), Port("", 0, 81), Port("", 0, 82), Port("", 0, 90))


@pytest.mark.parametrize(
    "line",
    [
        *("--network-alias a", "--network a --network a", "--network a --network none", "--network name=a,mtu=1"),
        *("--network container:a --network b", "--network container:a -P", "--network alias=a", "--dns 1.2.3"),
        *("--expose 0", "--expose 9-1", "--expose 80/x", "--dns-search \x7f"),
    ],
)
def test_flags_that_cannot_hold_are_refused(line):
    with pytest.raises(SdockerError) as refusal:
        request_of(line)
    assert refusal.value.hint


def test_a_known_name_has_addresses_and_nothing_else():
    for kind, count in ((1, 2), (28, 0)):
        question = name_server.parse(asked := query(b"Db.Front", kind))
        reply = name_server.answer(question, ["10.0.0.2", "10.0.0.3"])
        assert question.name == "db.front" and reply[12 : len(asked)] == asked[12:]
        assert struct.unpack_from("!4H", reply) == (7, 0x8180, 1, count)
        assert reply.endswith(socket.inet_aton("10.0.0.3")) == bool(count)


def test_a_damaged_question_is_dropped_or_gets_an_answer_that_fits():
    chance, answered = random.Random(1), 0
    for _ in range(5000):
        data = bytearray(query(b".".join([b"a" * chance.randint(1, 63)] * chance.randint(1, 5))))
        for _ in range(chance.randint(0, 2)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        if question := name_server.parse(bytes(data[: chance.choice([None, chance.randrange(len(data))])])):
            assert len(name_server.answer(question, ["10.0.0.2"] * 100)) <= 512
            answered += 1
    assert 100 < answered < 4000
