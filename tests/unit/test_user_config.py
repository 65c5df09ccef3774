"""A user's own defaults."""

import contextlib
import os
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slurm_docker.cli import flags, options, run
from slurm_docker.common.errors import SdockerError
from slurm_docker.images import places
from slurm_docker.images.index import Stores
from slurm_docker.wire import config, user_config

TEXT = """version = 1
[stores]
user = "~/store-{uid}"
[mounts]
site = [{source = "~", target = "/data", read_only = true}, {source = "cache", target = "/cache"}]
[environment]
A = "config"
B = "config"
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SDOCKER_STORE", raising=False)
    path = tmp_path / ".config/sdocker/config.toml"
    path.parent.mkdir(parents=True)
    path.write_text(TEXT)
    return path


def built(*words):
    wanted = run.build(*options.parse(flags.RUN, [*words, "image"], "run"), {}, words)
    mounts = {each.target: each.volume or each.source for each in wanted.request.mounts if each.origin == "user"}
    return mounts, {name: value for name, value in wanted.command.env.items() if name in "AB"}


def test_the_command_line_wins(file, tmp_path):
    assert built() == ({"/data": str(tmp_path), "/cache": "cache"}, {"A": "config", "B": "config"})
    assert built("-eB=flag", "-v", "/usr:/data/") == (
        {"/data/": "/usr", "/cache": "cache"},
        {"A": "config", "B": "flag"},
    )


def test_under_the_name_docker_only_the_store_holds(file, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["docker"])
    assert built() == ({}, {})
    site = config.Config(stores=config.Stores(user="/site/{user}"))
    assert Stores(places.of_node(site)).own.path == f"{tmp_path}/store-{os.getuid()}"
    monkeypatch.setenv("SDOCKER_STORE", "/named")
    assert Stores(places.of_node(site)).own.path == "/named"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "version = 2 is unknown"),
        ("[stores]\nsite = []", "unknown key stores.site"),
        ('[stores]\nuser = "/scratch/$USER"', r"\$USER is unknown"),
        ('[stores]\nuser = "store"', "not an absolute path"),
        ("[environment]\nA = 1", "environment.A must be a string"),
        ('[mounts]\nsite = [{source = "/no/such"}]', "can't mount /no/such"),
        ('[mounts]\nsite = [{source = "./here", target = "/x"}]', "not an absolute path"),
    ],
)
def test_a_mistake_names_the_file(file, text, cause):
    file.write_text(text)
    with pytest.raises(SdockerError, match=f"config.toml: .*{cause}"):
        built()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(TEXT)), st.text('[]{}="~/$\n\\\0a1', max_size=4))
def test_any_edit_is_read_or_refused(file, position, text):
    file.write_text(TEXT[:position] + text + TEXT[position + 1 :])
    with contextlib.suppress(SdockerError):
        read = user_config.read()
        assert all(path.startswith("/") for path in (read.stores.user or "/", *(m.target for m in read.mounts.site)))
