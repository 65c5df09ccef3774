"""The API without a keeper: how a request to create becomes settings, and HTTP on a socket."""

import contextlib
import copy
import random
import socket
import sys
import threading

import pytest

from slurm_docker.api import connection, creation, execs, http, server
from slurm_docker.cli import create
from slurm_docker.common.errors import SdockerError
from slurm_docker.common.frozen import replace
from slurm_docker.plan.command import Command
from slurm_docker.task.run import ContainerSpec
from slurm_docker.wire.run import RunRequest

BODY = {
    "Image": "debian",
    "Cmd": ["--help"],
    "Entrypoint": ["sh", "-c"],
    "Env": ["A=1 2", "HOME"],
    "User": "nobody",
    "Tty": True,
    "StopTimeout": 0,
    "Labels": {"team": "a"},
    "Volumes": {"/data": {}, "/new": {}},
    "ExposedPorts": {"53/udp": {}},
    "Healthcheck": {"Test": ["CMD-SHELL", "true"], "Interval": 10**9},
    "HostConfig": {
        "Binds": ["/etc:/data:ro"],
        "Mounts": [{"Type": "tmpfs", "Target": "/a,b", "TmpfsOptions": {"SizeBytes": 4096, "Mode": 0o700}}],
        "NetworkMode": "front",
        "PortBindings": {"80/tcp": [{"HostIp": "", "HostPort": ""}, {"HostIp": "::1", "HostPort": "8080"}]},
        "CpuQuota": 50000,
        "Memory": 2**30,
        "MemorySwappiness": -1,
        "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
        "RestartPolicy": {"Name": "", "MaximumRetryCount": 0},
        "BlkioWeightDevice": [],
        "AutoRemove": True,
    },
    "NetworkingConfig": {"EndpointsConfig": {"back": {}, "front": {"Aliases": ["web"], "Links": None}}},
}
WORDS = """--user nobody -t --stop-timeout 0 -l team=a -v /etc:/data:ro --log-driver json-file --pull never
--mount type=tmpfs,"target=/a,b",tmpfs-size=4096,tmpfs-mode=700 --mount target=/new
--expose 53/udp -p 80 -p [::1]:8080:80
--health-cmd true --health-interval 1s --network name=front,alias=web --network back --cpus 1 -m 1g
--ulimit core=0 --rm --entrypoint sh debian -c --help"""


@pytest.fixture(autouse=True)
def as_docker(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["docker"])


def wanted(body):
    return creation.wanted(body, [], create.for_the_api)


def test_fields_mean_what_their_flags_mean():
    ours, typed = wanted(BODY), create.for_the_api(["-e", "A=1 2", *WORDS.split()])
    assert ours.request == replace(typed.request, only_creates=True)
    assert replace(ours.process, asked="", creatable=()) == replace(typed.process, creatable=())


def test_a_device_request_chooses_gpus():
    request = {"Driver": "nvidia", "DeviceIDs": ["0", "2"], "Capabilities": [["gpu", "video"]]}
    ours = wanted({"Image": "debian", "HostConfig": {"DeviceRequests": [request]}}).request
    assert ours.gpus[0].names == ("0", "2") and ours.driver_capabilities == ("gpu", "video")


@pytest.mark.parametrize(
    ("host", "named"),
    [
        ({"OomKillDisable": True}, "HostConfig.OomKillDisable"),
        ({"MemorySwappiness": 40}, "HostConfig.MemorySwappiness"),
        ({"OfALaterRelease": "on"}, "HostConfig.OfALaterRelease"),
        ({"Mounts": [{"Type": "volume", "Target": "/v", "VolumeOptions": {"Subpath": "a"}}]}, "Subpath"),
        ({"RestartPolicy": {"Name": "often"}}, "restart policy often"),
        ({"RestartPolicy": {"Name": "always"}, "AutoRemove": True}, "AutoRemove can't go with a restart policy"),
        ({"Memory": "1g"}, "HostConfig.Memory must be a whole number"),
        ({"Binds": ["/a\0:/b"]}, "HostConfig.Binds has a NUL"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(host, named):
    with pytest.raises(SdockerError, match=named):
        wanted({"Image": "debian", "HostConfig": host})


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def test_any_value_in_any_field_is_taken_or_refused_in_words():
    values = [None, True, -1, 10**400, 0.5, "", "-", ",", '"', "\n", "\ud800", [1], [[]], [{}], {"a": 1}, {"": None}]
    chance, outcomes = random.Random(1), set()
    for _ in range(1500):
        body = copy.deepcopy(BODY)
        holder, key = chance.choice([*_places(body)])
        holder[key] = chance.choice(values)
        try:
            outcomes.add(type(wanted(body)))
        except SdockerError:
            outcomes.add(SdockerError)
    assert outcomes == {ContainerSpec, SdockerError}


@contextlib.contextmanager
def served(answer):
    ours, theirs = socket.socketpair()

    def serve():
        with theirs:
            connection.Connection(theirs, answer).serve()

    thread = threading.Thread(target=serve)
    thread.start()
    with ours:
        yield ours
    thread.join()


def exchange(data):
    with served(server.answer) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return b"".join(iter(lambda: client.recv(4096), b""))


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        (b"GET /v1.44/_ping", b"200", b"Api-Version: 1.45"),
        (b"GET /v1.99/version", b"400", b"Maximum supported API version is 1.45"),
        (b"POST /v1.45/containers/a/update", b"501", b"does not serve POST /containers/a/update"),
        (b"POST /swarm/leave", b"503", b"with-docker"),
        (b"GET /containers/json?filters=%7B%22a%22:[]%7D", b"400", b"invalid filter 'a'"),
        (b"GET /exec/%00/json", b"400", b"NUL"),
        (b"GET /\xff", b"400", b"not HTTP"),
    ],
)
def test_statuses_and_words(line, status, words):
    answer = exchange(line + b" HTTP/1.1\r\nHost: x\r\n\r\n")
    assert answer.split()[1] == status and words in answer


def test_a_body_that_was_not_read_does_not_spoil_the_next_request():
    first = b"POST /nothing HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\n\r\nabc"
    assert exchange(first + b"GET /_ping HTTP/1.1\r\nHost: x\r\n\r\n").endswith(b"\r\n\r\nOK")


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_hijacked_stream_starts_only_when_the_headers_have_been_read(is_guarded, monkeypatch):
    if not is_guarded:
        monkeypatch.setattr(connection, "_await_reading", lambda _: None)
    has_talked = threading.Event()

    def talk(peer, early):
        peer.sendall(early)
        has_talked.set()

    with served(lambda _: http.Hijack(talk, "raw")) as client:
        client.sendall(b"POST /a HTTP/1.1\r\nHost: x\r\nUpgrade: tcp\r\nConnection: Upgrade\r\n\r\ntyped")
        has_talked.wait(0.2 if is_guarded else None)
        first = client.recv(4096)
        assert first.startswith(b"HTTP/1.1 101 ") and first.endswith(b"\r\n\r\n") == is_guarded
        assert (first + client.recv(4096)).endswith(b"\r\n\r\ntyped")


def test_only_execs_that_do_not_run_are_forgotten(monkeypatch):
    monkeypatch.setattr(execs, "MAX_IDLE", 3)
    known = execs.Known()
    made = [execs.Exec(ContainerSpec(RunRequest(""), Command(("true",))), [], b"", (0, 0)) for _ in range(5)]
    made[0].pid = 1
    for each in made:
        known.add(each)
    assert known.find(made[0].id) is made[0] and known.find(made[4].id) is made[4]
    with pytest.raises(SdockerError, match="No such exec"):
        known.find(made[1].id)
