import contextlib
import json
import os
import re
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.common.errors import SdockerError
from slurm_docker.common.frozen import replace
from slurm_docker.wire import addresses, protocol, schema, shim_protocol
from slurm_docker.wire.run import GpuChoice, RunRequest, TaskView
from slurm_docker.wire.values import Metadata, Mount, Port

TEXT = st.binary(max_size=12).map(lambda data: os.fsdecode(data.replace(b"\0", b"")))
REQUESTS = st.builds(
    RunRequest,
    image=TEXT,
    task=st.builds(TaskView, directory=TEXT, variables=st.dictionaries(TEXT, TEXT, max_size=3)),
    mounts=st.lists(
        st.builds(Mount, kind=st.sampled_from(["bind", "tmpfs"]), target=TEXT, source=TEXT, read_only=st.booleans()),
        max_size=3,
    ).map(tuple),
    gpus=st.lists(st.builds(GpuChoice, source=TEXT, count=st.none() | st.integers(0, 9)), max_size=2).map(tuple),
)
KEYS = st.sampled_from(["image", "task", "mounts", "kind", "target", "gpus", "names", "shm_size", "variables", "pull"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


def deliver(data, fds=(), **limits):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if data:
            socket.send_fds(theirs, [data], fds)
        theirs.shutdown(socket.SHUT_WR)
        return protocol.receive(ours, **{"limit": protocol.MAX_REQUEST, **limits})


@given(REQUESTS)
def test_requests_arrive_whole(request):
    assert schema.load_strictly(RunRequest, deliver(protocol.encode(request)).body) == request


@given(REQUESTS, st.data())
def test_a_truncated_request_is_never_taken(request, data):
    whole = protocol.encode(request)
    with pytest.raises(protocol.Hangup):
        deliver(whole[: data.draw(st.integers(0, len(whole) - 1))])


@given(
    st.binary(max_size=60)
    | st.sampled_from([b"[" * 50_000, b"null", b'{"version":1}', b'{"version":99,"kind":"run","body":0}'])
)
def test_other_bytes_are_refused(text):
    with pytest.raises(SdockerError):
        deliver(protocol.LENGTH.pack(len(text)) + text)


@given(st.dictionaries(KEYS, JSON))
def test_any_json_is_a_typed_request_or_refused(fields):
    with contextlib.suppress(SdockerError):
        request = schema.load_strictly(RunRequest, {"image": "x", **fields})
        assert schema.load_strictly(RunRequest, deliver(protocol.encode(request)).body) == request
        assert type(request.shm_size) is int and b"\0" not in os.fsencode(request.image)


def test_oversized_messages_are_refused_unread():
    with pytest.raises(SdockerError, match="limit"):
        deliver(protocol.LENGTH.pack(2**32 - 1))


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_surplus_descriptors_are_refused_and_closed(allowed):
    before = os.listdir("/proc/self/fd")
    with pytest.raises(SdockerError, match="descriptors"):
        deliver(protocol.encode(protocol.Done()), [1, 1, 1], max_fds=allowed)
    assert os.listdir("/proc/self/fd") == before


def test_frozen_classes_behave_as_dataclasses_do():
    port = Port("", 1, inside=2)
    assert {port, replace(port), replace(port, inside=3)} == {Port("", 1, 2), Port("", 1, 3)}
    assert Metadata().labels is not Metadata().labels and repr(port) == "Port(address='', outside=1, inside=2)"
    for wrong in (
        lambda: Port("", 1),
        lambda: Port("", 1, 2, 3),
        lambda: Port("", 1, 2, inside=2),
        lambda: Metadata(x=1),
    ):
        with pytest.raises(TypeError):
            wrong()
    with pytest.raises(AttributeError):
        port.inside = 3


def test_the_c_entry_speaks_this_protocol():
    source = (Path(protocol.__file__).parents[1] / "entry.c").read_text()
    names = ("SDOCKERD", "REQUEST", "SITES_KEEPER", "OWN_KEEPER")
    daemon, text, sites, own = (json.loads(re.search(f"#define {name} (.*)", source)[1]) for name in names)
    assert (daemon, protocol.decode(text.encode())) == (protocol.SOCKET, ("%s", {}))
    assert sites % (7, 8, 9) == addresses.of_sites_keeper(7, 8, 9)
    assert own % (os.getuid(), 7, os.getgid(), "job") == addresses.of_own_keeper(7, addresses.JOB)


def test_python_has_the_shims_numbers_for_messages():
    header = (Path(protocol.__file__).parents[1] / "launcher/shim.h").read_text()
    numbers = {name: number for number, name in enumerate(re.findall(r"(?m)^    MSG_(\w+)", header), 1)}
    known = {name: value for name, value in vars(shim_protocol).items() if name in numbers}
    assert len(known) > 10 and known == {name: numbers[name] for name in known}
