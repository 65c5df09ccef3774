"""What the release stored still opens, and no format changes unnoticed."""

import json
import os
import socket
import typing
from pathlib import Path

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.keeper.handlers import HANDLERS
from slurm_docker.plan import references
from slurm_docker.wire import (
    config,
    driver,
    files,
    lasting,
    networks,
    operations,
    protocol,
    run,
    schema,
    site,
    store,
    user_config,
    values,
)

FIXTURES = Path(__file__).parent / "fixtures"
V1 = FIXTURES / "v1"
MODULES = (config, files, driver, lasting, networks, operations, protocol, run, site, store, user_config, values)
OPERATIONS = operations.Operation.__subclasses__()
# Only what root reads needs limits. A keeper is its user's own.
REQUESTS = [site.AppendAudit, site.FindNodeImages, site.UpdateNodeStore, site.SavePrivateImage]


def with_later_key(name):
    return json.dumps(json.loads((V1 / name).read_text()) | {"added_later": [1]}).encode()


@pytest.mark.parametrize("data", [b"", b"[]", b'{"version": 99}', b'{"version": 1}', b"\xff", b"[" * 100_000], ids=len)
def test_a_file_that_cannot_be_read_says_so(data):
    with pytest.raises(files.Unreadable):
        files.read(files.Manifest, data)


def test_the_small_files_of_version_1():
    assert "/etc/sdocker/epilog" in files.read(files.Manifest, with_later_key("installed.json")).files
    assert files.job_gpus((V1 / "prolog").read_text() + "added=later\n") == (0, 1)
    for line in (V1 / "audit.log").read_bytes().splitlines():
        assert schema.encode(files.read(files.AuditLine, line)) == line


def test_the_policy_of_version_1():
    assert config.parse((V1 / "config.toml").read_bytes()).version == 1
    with pytest.raises(SdockerError, match="unknown key added_later"):
        config.parse(b"added_later = 1\n" + (V1 / "config.toml").read_bytes())


def test_the_private_tags_of_version_1():
    tag = (V1 / "private-tags.txt").read_text().split()[1]
    assert references.of_private_tag(2001, tag).short == "mine:v1"
    assert references.private_tag(2001, references.parse("mine:v1")) == tag


def spelt(kind):
    """The same in every version of Python."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is None:
        return getattr(kind, "__name__", "..." if kind is ... else repr(kind))
    names = {typing.Annotated: "limited", typing.Literal: "one of", tuple: "list", dict: "table"}
    return f"{names.get(origin, 'either')}({', '.join(map(spelt, parts))})"


def schemas():
    yield f"protocol {protocol.VERSION}"
    for module in MODULES:
        for name, kind in vars(module).items():
            if isinstance(kind, type) and kind.__module__ == module.__name__ and "__eq__" in vars(kind):
                version = f" version {kind.version}" if isinstance(vars(kind).get("version"), int) else ""
                result = f" -> {spelt(kind.result_type())}" if kind in OPERATIONS else ""
                yield f"{module.__name__.rpartition('.')[2]}.{name}{version}{result}"
                yield from (f"    {key}: {spelt(each)}" for key, each in kind.__annotations__.items())


def test_no_schema_has_changed_unnoticed():
    """If one has, see docs/contributing.md for whether its version must go up."""
    now, snapshot = "".join(f"{line}\n" for line in schemas()), FIXTURES / "schemas.txt"
    if os.environ.get("SDOCKER_UPDATE_SCHEMAS"):
        snapshot.write_text(now)
    assert now == snapshot.read_text()


def unlimited(kind, where):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        parts = typing.get_args(parts[0])
    elif origin is dict or ... in parts:
        yield where
    for part in parts:
        yield from unlimited(part, where)
    if origin is None and isinstance(kind, type):
        for name, each in getattr(kind, "__annotations__", {}).items():
            yield from unlimited(each, f"{where}.{name}")


def test_every_list_in_a_request_has_a_limit():
    assert [where for kind in REQUESTS for where in unlimited(kind, kind.__name__)] == []
    # The control: an answer has some without.
    assert "answer.mounts" in unlimited(run.Description, "answer")


def test_a_list_over_its_limit_is_refused_by_name():
    assert len(schema.load_strictly(operations.ReadStats, {"names": ["a"] * 1000, "ended_too": True}).names) == 1000
    with pytest.raises(SdockerError, match="1001 names, and the limit is 1000"):
        schema.load_strictly(operations.ReadStats, {"names": ["a"] * 1001, "ended_too": True})


def test_every_operation_has_a_handler_of_its_own():
    assert {*HANDLERS} == {*OPERATIONS} and len({*HANDLERS.values()}) == len(OPERATIONS)
    for kind, handler in HANDLERS.items():
        *_, request, result = typing.get_type_hints(handler).values()
        assert request == kind
        # That one answers early, and then waits for its client.
        assert result == (kind.result_type() or type(None)) or kind is operations.OpenFiles


@pytest.mark.parametrize(("version", "words"), [(1, "older than the sdocker"), (99, "newer than the sdocker")])
def test_another_release_is_told_so_in_a_form_that_it_reads(version, words):
    with pytest.raises(SdockerError, match=words):
        protocol.decode(json.dumps({"version": version, "kind": "run", "body": {}}).encode())
    ours, theirs = socket.socketpair()
    with ours, theirs:
        protocol.send(ours, protocol.Failure("cause", "hint"))
        envelope = json.loads(theirs.recv(4096)[protocol.LENGTH.size :])
    assert (envelope["version"], envelope["kind"], envelope["body"]["hint"]) == (1, "error", "hint")
