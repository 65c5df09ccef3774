"""How Apptainer's command lines are read. The lab compares what they do with real Apptainer."""

import contextlib
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_docker.cli.apptainer import actions, flags, mounts, variables
from slurm_docker.common.errors import SdockerError
from slurm_docker.wire import config

PIECES = [*",:=\\\"'/. \n$#;", "a", "ro", "src=", "dst=", "type=bind", "image-src=", "export ", "A="]
SYNTAX = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
HOST = {"SLURM_JOB_ID": "1"}


def options(*words, **host):
    return actions.read("exec", [*words, "image"], host)[0]


def test_the_manual_has_every_flag():
    sections = (Path(__file__).parents[2] / "docs/apptainer.md").read_text().split("\n### ")[1:]
    documented = {}
    for section in sections:
        rows = re.findall(r"^\| (`-.*?) \| (\w+) \| (.*) \|$", section, re.M)
        verbs = re.findall("`(.*?)`", section.partition("\n")[0]) or [section.partition("\n")[0]]
        documented[tuple(verbs)] = {(name, *row[1:]) for row in rows for name in re.findall("`(.*?)`", row[0])}

    def rows_of(table):
        return {(name, flag.treatment, flag.note) for flag in table for name in flag.names.split()}

    assert documented.pop(("Wherever an image is fetched",)) == rows_of(flags.FETCHING)
    documented[("",)] = documented.pop(("Before the command",))
    assert {verb for verbs in documented for verb in verbs} == {*flags.TABLES}
    for verbs, rows in documented.items():
        assert rows == rows_of(flag for verb in verbs for flag in flags.TABLES[verb]) - rows_of(
            [flags.HELP, *flags.FETCHING]
        )


def test_a_variable_yields_to_its_flag_unless_it_adds_mounts():
    read = options(
        "--home=/a", "-B/b", "--cleanenv=false", APPTAINER_HOME="/x", SINGULARITY_BIND="/c", APPTAINER_CLEANENV="1"
    )
    assert (read.all("--home"), read.all("--bind"), read.on("--cleanenv")) == (["/a"], ["/b", "/c"], False)
    assert options(APPTAINER_PWD="/a", SINGULARITY_PWD="/s").last("--cwd") == "/a"
    with pytest.raises(SdockerError, match="APPTAINER_NV"):
        options(APPTAINER_NV="perhaps")


def test_a_login_that_is_always_set_is_named_only_for_a_fetch(capfd):
    host = {"APPTAINER_DOCKER_PASSWORD": "secret"}
    actions.read("exec", ["file.sif"], host)
    assert capfd.readouterr().err == ""
    actions.read("exec", ["docker://name"], host)
    assert "without --docker-password" in (warning := capfd.readouterr().err) and "secret" not in warning


def test_no_env_keeps_a_variable_outside():
    host = HOST | {"A": "1", "B": "2"}
    passed = actions.from_words("exec", ["--no-env", "A", "docker://name", "true"], host, False).command.base_env
    assert "A" not in passed and passed["B"] == "2"


def test_commas_part_binds_and_their_options():
    found = mounts.asked(options("-B", r"/a:/b:ro,image-src=/in,/c\,d,ro:/e"), "/here")
    assert [(each.source, each.target, each.read_only, each.image_path) for each in found] == [
        ("/a", "/b", True, "/in"),
        ("/c,d", "/c,d", False, ""),
        ("/here/ro", "/e", False, ""),
    ]


def test_a_directory_that_the_policy_refuses_is_named_and_not_started_in(monkeypatch, tmp_path, capfd):
    def workdir():
        return actions.from_words("exec", ["--no-home", "docker://name", "true"], HOST, False).request.workdir

    monkeypatch.chdir("/usr/share")
    assert workdir() == "/usr/share"
    monkeypatch.setattr(config, "read", lambda: config.Config(mounts=config.Mounts(roots=(str(tmp_path),))))
    assert workdir() in ("/", "/root") and "/usr/share is not mounted" in capfd.readouterr().err


@settings(derandomize=True)
@given(st.sampled_from(["--bind", "--mount", "--env", "--home", "--scratch", "--no-mount"]), SYNTAX)
def test_any_value_is_read_or_refused_with_a_hint(flag, text):
    try:
        wanted = actions.from_words("exec", [flag, text, "docker://name", "true"], HOST, False)
    except SdockerError as error:
        assert error.hint
    else:
        assert all(mount.source.startswith("/") for mount in wanted.request.mounts if mount.kind == "bind")


@settings(derandomize=True)
@given(SYNTAX, SYNTAX)
def test_an_env_file_gives_back_what_was_quoted(tmp_path_factory, value, noise):
    path = tmp_path_factory.mktemp("env") / "file"
    path.write_text(f'# A comment\nexport A={shlex.quote(value)}; B="$A"\n')
    assert variables.injected(options("--env-file", str(path)), {}) == {"A": value, "B": value}
    path.write_text(noise)
    with contextlib.suppress(SdockerError):
        assert all(name in noise for name in variables.injected(options("--env-file", str(path)), {}))
