"""The prolog, the epilog, and sdockerd's own reaping."""

import contextlib
import fcntl
import json
import os
import struct
import subprocess
from pathlib import Path

import pytest
from lab import cgroups, cleanup, driving, nodes, overrides

HOLD = "srun --gres=gpu:{} sdocker run lab/busybox sh -c 'echo job $SLURM_JOB_ID.; cat'"


def hook(root, name, job):
    return root.run(f"env -i SLURM_JOB_ID={job} SLURM_JOB_GPUS=1,3 /etc/sdocker/{name}")


def set_immutable(directory, on):
    get_flags, set_flags, immutable = 0x80086601, 0x40086602, 0x10
    fd = os.open(nodes.path("node1", directory), os.O_RDONLY)
    (flags,) = struct.unpack("l", fcntl.ioctl(fd, get_flags, bytes(8)))
    fcntl.ioctl(fd, set_flags, struct.pack("l", flags & ~immutable | immutable * on))
    os.close(fd)


@contextlib.contextmanager
def without(*names):
    cleanup.await_full_pool()
    driving.service("kill", *names)
    try:
        yield
    finally:
        driving.service("start", *names)


def test_prolog_records_the_jobs_gpus(user, other):
    other.start(HOLD.format(1)).expect("job")
    assert user.out("srun --gres=gpu:2 sh -c 'cat /run/sdocker/jobs/$SLURM_JOB_ID'") == "version=1\ngpus=1,2"


def test_hooks_are_safe_twice_and_start_no_python_without_containers(root):
    with overrides.replaced("/opt/sdocker/bin/sdocker", "#!/bin/sh\necho started", mode=0o755):
        for name in ("prolog", "prolog", "epilog", "epilog"):
            done = hook(root, name, 99999)
            assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_epilog_removes_containers_without_sdockerd(user, other):
    bystander = other.start(HOLD.format(1))
    bystander.expect("job")
    spared = cleanup.only_container()
    job = user.start(HOLD.format(1))
    number = job.expect(r"job (\d+)\.")[1]
    (name,) = driving.until(lambda: len(found := {*cleanup.containers()} - {spared}) == 1 and found, "its container")
    with without("sdockerd"):
        user.out(f"scancel --signal=KILL {number}")
        user.wait_job(number)
        assert {name, spared} & {*cleanup.containers()} == {spared}
        assert bystander.finish() == 0


def test_epilog_passes_while_docker_is_down(user, root):
    job = user.start(HOLD.format(1))
    number = job.expect(r"job (\d+)\.")[1]
    with without("dockerd"):
        assert job.finish() == 0
        user.wait_job(number)
        done = hook(root, "epilog", number)
        assert done.returncode == 0 and "Docker is not running" in done.stderr
        assert user.out("srun echo plain") == "plain"


@pytest.mark.parametrize("gpus", [0, 1])
def test_epilog_fails_only_for_a_gpu_container_that_cannot_be_removed(user, root, gpus):
    job = user.start(HOLD.format(gpus))
    number = job.expect(r"job (\d+)\.")[1]
    name = cleanup.only_container()
    # An immutable directory among its files makes Docker's removal fail.
    blocked = "/var/lib/docker/containers/" + root.out(f"docker inspect --format '{{{{.Id}}}}' {name}") + "/blocked"
    nodes.path("node1", f"{blocked}/x").mkdir(parents=True)
    set_immutable(blocked, True)
    try:
        done = hook(root, "epilog", number)
        assert done.returncode == gpus and name in done.stderr and ("GPU-" in done.stderr) == bool(gpus)
        job.finish()
        user.wait_job(number)
        assert ("Epilog error" in root.out("sinfo --list-reasons")) == bool(gpus)
    finally:
        set_immutable(blocked, False)
        root.out("scontrol update nodename=node1 state=resume 2>/dev/null; true")


def test_a_missed_epilog_leaks_nothing(user, root):
    with overrides.replaced("/etc/sdocker/epilog", "#!/bin/sh", mode=0o755):
        job = user.start(HOLD.format(1))
        number = job.expect(r"job (\d+)\.")[1]
        with without("sdockerd"):
            user.out(f"scancel --signal=KILL {number}")
            user.wait_job(number)
            root.out(f"touch --date='-5 minutes' /run/sdocker/jobs/{number}")
            assert cleanup.containers()
        cleanup.settle()


def test_a_reboot_leaks_nothing(user, root):
    job = user.start(HOLD.format(1))
    job.expect("job")
    with without("sdockerd", "dockerd"):
        # What a reboot leaves: Docker's files and ours, no process of the job, and its pid in other hands.
        root.out("pkill -KILL -x shim; pkill -KILL containerd; rm -r /run/sdocker")
        job.finish()
        (record,) = nodes.path("node1", "/var/lib/sdocker/containers").iterdir()
        record.write_text(
            json.dumps(json.loads(record.read_text()) | {"shim_pid": int(driving.service("pid", "munged"))})
        )
    cleanup.settle()
    assert user.out("srun sdocker run lab/busybox echo again") == "again"


@pytest.mark.skipif(cgroups.is_v2(), reason="with cgroup v2, Slurm kills whatever is in a step's cgroup")
@pytest.mark.parametrize("run", ["sdocker run lab/busybox", ""])
def test_a_cgroup_that_was_busy_when_its_job_ended_is_removed(user, run):
    """The stand-in is for a helper that enters after Slurm's last kill. The control has no container."""
    job = user.start(f"srun {run} sh -c 'echo job $SLURM_JOB_ID.; cat'")
    number = job.expect(r"job (\d+)\.")[1]
    (top,) = Path(cgroups.tops()["cpuset"]).glob(f"node1/*/uid_*/job_{number}")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as late:
        (top / "step_0/task_0/cgroup.procs").write_text(str(late.pid))
        job.finish()
        user.wait_job(number)
        driving.until(lambda: not nodes.admin("node1", "ps", "-e").count("slurmstepd"), "Slurm to give up")
        assert top.exists() and late.poll() is None
    if not run:
        user.out("sleep 5")
        for path in ("step_0/task_0", "step_0", "."):
            (top / path).rmdir()
    driving.until(lambda: not top.exists(), "the job's cgroup to go")


def test_without_the_prolog_the_controller_answers(user, other):
    other.start(HOLD.format(1)).expect("job")
    # The forged view has no filter, so only the job's indices can bound it.
    view = {"task": {"usable_devices": [f"/dev/nvidia{minor}" for minor in range(4)]}, "image": "lab/debian"}
    user.program("forge.py")
    look = f"srun --gres=gpu:2 /opt/sdocker/bin/python forge.py '{json.dumps(view)}' [] sh -c 'echo /dev/nvidia[0-9]'"
    with_prolog = user.out(look)
    with overrides.replaced("/etc/sdocker/prolog", "#!/bin/sh", mode=0o755):
        assert user.out(look) == with_prolog == "/dev/nvidia0 /dev/nvidia3"
