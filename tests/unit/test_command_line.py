import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.cli import dispatch, flags, mount_syntax, options, values
from slurm_docker.common.errors import SdockerError
from slurm_docker.common.units import parse_size
from slurm_docker.wire.values import Mount

SYNTAX = st.lists(
    st.sampled_from(
        [
            *',:="/. -0159',
            "type=",
            "bind",
            "tmpfs",
            "src=",
            "dst=",
            "ro",
            "size=",
            "mode=",
            "device=",
            "all",
            "é",
            "\n",
            "nofile=",
        ]
    ),
    max_size=12,
).map("".join)


def parse(*words):
    return options.parse(flags.RUN, words, "run")


def test_dockers_spellings():
    found, rest = parse(
        "-ite", "A=1", "-eB", "-v=/a:/b", "--net=host", "--rm=false", "--env", "-x", "image", "-v", "--", "x"
    )
    assert (found.all("--env"), found.all("--volume"), found.last("--network")) == (
        ["A=1", "B", "-x"],
        ["/a:/b"],
        "host",
    )
    assert (found.on("--tty"), found.on("--rm"), rest) == (True, False, ["image", "-v", "--", "x"])


@pytest.mark.parametrize(
    ("words", "text"),
    [(["--gpu", "1"], "--gpus"), (["-e"], "NAME"), (["--rm=maybe"], "true"), (["--link=a"], "own")],
)
def test_bad_flags_get_a_hint(words, text):
    with pytest.raises(SdockerError) as caught:
        parse(*words)
    assert text in caught.value.hint


def test_all_refused_flags_are_named_at_once():
    with pytest.raises(SdockerError, match="--use-api-socket, --sysctl"):
        parse("--use-api-socket", "--runtime=nvidia", "--sysctl", "X", "image")


# Any bytes, as Python decodes argv. A bare st.text() would first spend seconds on a table of all of Unicode.
@given(st.lists(st.binary().map(os.fsdecode) | st.sampled_from(["--", "-", "-v", "--rm", "--help", "é"])))
def test_all_after_the_image_is_the_commands(words):
    assert parse("--rm", "image", *words)[1] == ["image", *words]


@given(SYNTAX)
def test_parsers_refuse_and_never_crash(text):
    parsers = (parse, values.gpus, values.ulimit, mount_syntax.tmpfs, lambda value: parse_size(value, "x"))
    for parser in (
        *parsers,
        lambda value: mount_syntax.volume(value, "/h"),
        lambda value: mount_syntax.long_form(value, "/h"),
    ):
        try:
            parser(text)
        except SdockerError as error:
            assert error.hint


@given(st.text('ab ,:="é', min_size=1), st.booleans())
def test_any_path_survives_mounts_quoting(name, read_only):
    field = '"source=/{}"'.format(name.replace('"', '""'))
    mount = mount_syntax.long_form(f"type=bind,{field},target=/x" + ",readonly" * read_only, "/")
    assert mount == Mount("bind", "/x", f"/{name}", read_only)


@pytest.mark.parametrize("text", ["data/set:/x", "d:/x", "~:/x", ":/x", "/a:/b:shared", "/a:/b:ro:x"])
def test_bad_volumes(text):
    with pytest.raises(SdockerError):
        mount_syntax.volume(text, "/h")


@pytest.mark.parametrize("text", ["", "0,1", "two", "device=0,count=1", "capabilities=magic", '"device=0'])
def test_unclear_gpus_are_refused(text):
    with pytest.raises(SdockerError):
        values.gpus(text)


def test_sizes():
    assert [parse_size(text, "x") for text in ("12", "1k", "1.5G", "2GiB", "64mb")] == [
        12,
        1024,
        3 << 29,
        2 << 30,
        64 << 20,
    ]


@given(
    st.dictionaries(st.text("AB_c1", min_size=1), st.text(" =#'\"$é\t")),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n  # note\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_env_files_read_the_same_however_saved(env, newline, encoding):
    data = newline.join(f"{name}={value}" for name, value in env.items()).encode(encoding)
    assert values.parse_env_file(data, {}, "f") == env


@given(st.binary())
def test_any_env_file_is_read_or_refused(data):
    with contextlib.suppress(SdockerError):
        assert all(name and "\0" not in name + value for name, value in values.parse_env_file(data, {}, "f").items())


def test_the_docs_table_matches_the_code():
    documented = {}
    for row in re.findall(
        r"^\| (`-.*?) \| (\w+) \| (.*) \|$", (Path(__file__).parents[2] / "docs/flags.md").read_text(), re.M
    ):
        documented |= dict.fromkeys(re.findall(r"`(-[\w-]+)", row[0]), (row[1], row[2].replace("`", "")))
    assert documented == {name: (flag.treatment, flag.note) for flag in flags.RUN for name in flag.names.split()}


def test_a_tasks_start_imports_nothing_slow():
    script = "import sys, slurm_docker.cli.run, slurm_docker.cli.spank; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True).split()
    assert "slurm_docker.wire.sdockerd" in loaded and not {
        "click",
        "docker",
        "pynvml",
        "yaml",
        "tomli",
        "dataclasses",
    } & set(loaded)


@pytest.mark.parametrize(
    ("words", "usage"),
    [
        ("-h", ""),
        ("help", ""),
        ("help help", ""),
        ("help run", "run "),
        ("help run ubuntu", "run "),
        ("help container exec web ls", "exec "),
        ("help admin install", "admin install "),
        ("help image ls", "image ls "),
        ("ps -h", "ps "),
        ("submit -h", "submit "),
    ],
)
def test_dockers_ways_of_asking_for_help(words, usage, capsys):
    with pytest.raises(SystemExit) as end:
        dispatch(words.split())
    printed = capsys.readouterr().out
    assert end.value.code == 0 and printed.startswith(f"Usage: sdocker {usage}[OPTIONS]")
    assert not [line for line in printed.splitlines()[1:] if line.endswith("...")]


@pytest.mark.parametrize("option", ["-pshort", "-Ch100"])
def test_an_h_in_an_option_for_sbatch_does_not_ask_for_help(option, tmp_path):
    with pytest.raises(SdockerError, match="can't read"):
        dispatch(["submit", f"{tmp_path}/absent.yaml", option])
