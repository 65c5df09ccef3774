"""An Apptainer image's scripts. Real shells are the oracle for what is evaluated without one."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_docker.common.frozen import replace
from slurm_docker.plan import assignments, command, container, singularity
from slurm_docker.plan.command import DEFAULT_PATH, SCRIPTS, Command
from slurm_docker.plan.model import DRIVER_LIBRARIES, Driver
from slurm_docker.wire.config import Config
from slurm_docker.wire.run import RunRequest
from slurm_docker.wire.values import Allocation, Identity, Image, Selection

IMAGE = Image("image", "sha256:0")
SHOW = ("/usr/bin/env", "-0")
PIECES = ["a", "/b:c", "$A", "${B}", "$C", "${A:-x}", '${C:-"y z"}', "${A:+$A:}", "\\$", "\\\\", '\\"', "\\n", "'q'"]
WORDS = st.lists(st.sampled_from([*PIECES, "}", "#", "~", " ", "*", "\\\n"]), max_size=4).map("".join)
VALUES = st.one_of(WORDS, WORDS.map('"{}"'.format), WORDS.map("'{}'".format))
LINES = st.builds("export {}={}{}".format, st.sampled_from("ABC"), VALUES, st.sampled_from(["\n", ";", " # c\n"]))
TEXTS = st.text("a $`\\\"'\n;{}#é", max_size=8)


def plan(image):
    caller = container.Caller(Identity(2001, 2001, (), "ada", "/home/ada"), Allocation(7, "0"), (-1,) * 16, 2**30)
    return container.make(RunRequest("image", network="host"), caller, image, Selection(), Driver(), Config())


def printed(argv, env):
    output = subprocess.run(argv, env=env, capture_output=True, check=True, text=True).stdout
    return dict(entry.split("=", 1) for entry in output.split("\0")[:-1])


@given(st.lists(LINES, max_size=3).map("".join))
def test_what_is_evaluated_without_a_shell_is_what_bash_gives(script):
    try:
        ours = assignments.after(script, {"A": "1 2"})
    except assignments.NeedsShell:
        return
    theirs = printed(["/bin/bash", "--norc", "-c", f"{script}\n/usr/bin/env -0"], {"A": "1 2"})
    assert ours == {name: value for name, value in theirs.items() if name in ("A", "B", "C")}


@pytest.mark.parametrize(
    "script",
    [
        *("export A=$(id)", "export A=`id`", "export A=$HOME/x", "export A=~/x", ". /x", "A=1", "A=1 true"),
        *('export A="', "export A=${B%c}", "export A=" + "${B:-" * 5000, "export A=a\n" + "export A=$A$A\n" * 99),
    ],
    ids=lambda script: script[:20],
)
def test_anything_else_is_left_to_a_shell(script):
    with pytest.raises(assignments.NeedsShell):
        assignments.after(script, {})


def settings_of(texts):
    names = [os.path.basename(path) for path in texts if path.startswith(singularity.ENV)]
    return singularity.settings(lambda path: texts.get(path, ""), names)


@settings(max_examples=60)
@given(TEXTS, st.lists(TEXTS, max_size=2), st.lists(TEXTS, max_size=2), st.lists(TEXTS, max_size=2))
def test_written_settings_stay_text(value, entrypoint, default, arguments):
    image = Image("", "", {"PATH": DEFAULT_PATH, "A": value}, ("printf", "%s\\0", "first", *entrypoint), (*default,))
    texts = singularity.settings_files(image)
    assert settings_of(texts) == image
    script = f'{texts[singularity.DOCKERS[0]]}printf "%s\\0" "$A"\n{texts[singularity.RUNSCRIPT]}'
    output = subprocess.check_output(["/bin/sh", "-c", script, "sh", *arguments], text=True)
    assert output.split("\0")[:-1] == [value, "first", *entrypoint, *(arguments or default)]


def test_an_image_without_a_shell_keeps_its_plain_variables_and_gets_a_warning():
    hard, plain = f"{singularity.ENV}/90-a.sh", f"{singularity.ENV}/91-b.sh"
    image = replace(IMAGE, env=settings_of({hard: "export A=$(id)", plain: "export B=1"}).env)
    made = plan(image=image)
    argv, env = launched(Command(SHOW), made.describe())
    assert argv == [*SHOW] and env["B"] == "1" and hard in made.warnings[0]
    assert not plan(image=replace(IMAGE, env=settings_of({plain: "export B=1"}).env)).warnings


def launched(wanted, seen_as, host=None):
    env = command.environment(wanted, seen_as, host or {})
    return command.with_scripts(wanted, seen_as, command.argv(wanted, seen_as), env)


@pytest.mark.parametrize("shell", ["/bin/bash", "/bin/sh"])
def test_the_order_of_strength(tmp_path, shell):
    (tmp_path / "noisy").write_text("echo noise")
    (tmp_path / "more").write_text('export SAW="$GIVEN$HOST$SLURM_JOB_ID$OWN"')
    (tmp_path / "a b.sh").write_text(
        f"source {tmp_path}/more\nexport GIVEN=script OWN=script BOTH=script SLURM_JOB_ID=script LATE=script\n"
        "export PATH=/tools LD_LIBRARY_PATH=/lib CUDA_VISIBLE_DEVICES=7 NVIDIA_VISIBLE_DEVICES=all"
    )
    own = {SCRIPTS: f"{shell}:{tmp_path}/a b.sh", "OWN": "image", "PS1": "> ", "BASH_ENV": f"{tmp_path}/noisy"}
    seen_as = replace(plan(image=replace(IMAGE, env=own)).describe(), route="binds")
    wanted = Command(
        SHOW,
        env={"GIVEN": "$secret", "UID": "5"},
        base_env={"HOST": "host", "BOTH": "host"},
        evaluated={"LATE": '"$LATE"$(echo 1)'},
    )
    argv, start = launched(wanted, seen_as, {"SLURM_JOB_ID": "7"})
    env = printed(argv, start)
    assert "secret" not in " ".join(argv)
    expected = {"SAW": "image", "GIVEN": "$secret", "OWN": "script", "BOTH": "script", "HOST": "host", "UID": "5"}
    expected |= {"SLURM_JOB_ID": "7", "LATE": '"script"1', "PS1": "> ", "NVIDIA_VISIBLE_DEVICES": "void"}
    expected |= {"PATH": "/tools:/usr/bin", "LD_LIBRARY_PATH": f"/lib:{DRIVER_LIBRARIES}"}
    assert {name: env.get(name) for name in expected} == expected
    assert env.get("CUDA_VISIBLE_DEVICES") == command.environment(wanted, seen_as, {}).get("CUDA_VISIBLE_DEVICES")
    assert [name for name in env if name.startswith("SDOCKER_")] == ["SDOCKER_GPU_UUIDS"]


def test_plain_values_and_arguments_are_evaluated_without_a_shell():
    seen_as = plan(image=replace(IMAGE, env={"PATH": "/a"}, entrypoint=("echo", "$PATH"))).describe()
    argv, env = launched(Command(("$PATH",), evaluated={"PATH": "/x:$PATH"}, evaluates_arguments=True), seen_as)
    assert (argv, env["PATH"]) == (["echo", "$PATH", "/x:/a"], "/x:/a")
