"""What the task sets for itself must neither be lost in Python's start, nor break it."""

import json
import re
import signal

import pytest
from lab import overrides

# The control: Python alone, with no program of ours before it.
BARE = "/opt/sdocker/bin/python -m slurm_docker"
STATUS = "grep SigIgn /proc/self/status"


@pytest.mark.parametrize("name", ["PIPE", "XFSZ"])
def test_an_ignored_signal_stays_ignored(user, name):
    script = f"""
    trap '' {name}
    {STATUS}
    sdocker run lab/busybox {STATUS}
    SDOCKER_CONTAINER_IMAGE=lab/busybox /opt/sdocker/bin/sdocker-spank {STATUS}
    {BARE} run lab/busybox {STATUS}
    """
    user.write("task", script)
    native, run, spank, control = (int(line.split()[1], 16) for line in user.out("srun bash -e task").splitlines())
    assert native == run == spank and native ^ control == 1 << signal.Signals[f"SIG{name}"] - 1


@pytest.mark.parametrize("variable", ["PYTHONHOME", "PYTHONPATH"])
def test_a_jobs_python_settings_are_for_its_own_python(anyone, variable):
    for module in ("json", "click", "docker"):
        anyone.write(f"{module}.py", "raise SystemExit('the wrong module')")
    setting = f"export {variable}=$PWD;"
    assert anyone.out(f"{setting} srun sdocker run -e {variable} lab/debian printenv {variable}") == anyone.directory
    options = "--container-image=lab/debian --container-mounts=."
    assert anyone.out(f"{setting} srun {options} printenv {variable}") == anyone.directory
    assert anyone.out(f"{setting} salloc --quiet sdocker launch lab/debian ssh node1 echo ran") == "ran"
    findings = json.loads(anyone.run(f"{setting} srun sdocker doctor --json").stdout)["findings"]
    assert [each["status"] for each in findings if each["check"] == "isolation"] == ["ok"]
    assert anyone.run(f"{setting} srun {BARE} run lab/debian true").returncode == 1


def test_a_copy_of_the_program_says_what_to_do(user):
    assert "Usage" in user.out("ln -s /usr/local/bin/sdocker link; ./link --help")
    user.refused("cp /usr/local/bin/sdocker copy; ./copy --help", f"{user.directory}/_sdocker", "make a link")
    user.refused("/opt/sdocker/bin/_sdocker --help", "no command of its own")


def test_a_task_starts_no_python(user):
    user.out("sdocker tag lab/busybox stored; ln -s /usr/local/bin/sdocker docker")
    with overrides.replaced("/opt/sdocker/bin/_sdocker", None):
        for line in (
            "sdocker run --rm -v ./new:/n -e A=1 --cpus 1 lab/busybox",
            "-n2 --gpus-per-task=1 sdocker run --gpus all --mount type=tmpfs,dst=/t -u 0 stored",
            "--mpi=pmix -n2 --container-image=lab/busybox --container-mounts=.",
            "./docker run lab/busybox",
        ):
            assert {*user.out(f"umask 027; srun {line} echo ran").split()} == {"ran"}
        assert user.out("stat -c %a new") == "750"
        service = "sdocker run -d --name a lab/busybox sleep 600; sdocker exec -d a true; sdocker exec a echo ran"
        assert re.fullmatch(r"[0-9a-f]{64}\nran", user.out(f"srun sh -ec '{service}'"))
        terminal = user.terminal("srun --pty sdocker run lab/busybox tty")
        terminal.expect("/dev/pts/0")
        assert terminal.finish() == 0
        user.refused("srun sdocker run --pull never absent", "is not on this node")
        with overrides.policy("[tasks]\ndelegate = false"):
            user.refused("srun sdocker run lab/busybox true", "_sdocker")


def test_the_tasks_own_descriptors_can_be_named(user):
    user.write("task", "sdocker run --env-file <(echo A=1) lab/busybox sh -c 'echo $A'")
    user.write("plain", "sdocker run -v /proc/self/fd/7:/f lab/busybox cat /f 7< f")
    assert user.out("echo 2 > f; srun bash task; srun bash plain") == "1\n2"
