"""The prolog, the epilog, and sdockerd's own sweeping."""

import contextlib
import subprocess
from pathlib import Path

import pytest
from lab import cgroups, cleanup, driving, nodes, overrides, versions

HOLD = "srun --gres=gpu:{} sdocker run lab/busybox sh -c 'echo job $SLURM_JOB_ID.; cat'"


def hook(root, name, job):
    return root.run(f"env -i SLURM_JOB_ID={job} SLURM_JOB_GPUS=1,3 /etc/sdocker/{name}")


def left_by(job):
    directories = ("/var/cache/sdocker/jobs", "/run/sdocker/keepers")
    return [path for directory in directories for path in nodes.path("node1", directory).glob(f"*{job}.*.*")]


@contextlib.contextmanager
def without(*names):
    driving.service("kill", *names)
    try:
        yield
    finally:
        driving.service("start", *names)


def test_prolog_records_the_jobs_gpus(user, other):
    other.start(HOLD.format(1)).expect("job")
    assert user.out("srun --gres=gpu:2 sh -c 'cat /run/sdocker/jobs/$SLURM_JOB_ID'") == "version=1\ngpus=1,2"


def test_hooks_are_safe_twice_and_start_no_python(root):
    with overrides.replaced("/opt/sdocker/bin/sdocker", "#!/bin/sh\necho started", mode=0o755):
        for name in ("prolog", "prolog", "epilog", "epilog"):
            done = hook(root, name, 99999)
            assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def kill_keeper(user, job):
    """Then it can't tidy up after itself."""
    user.out(f"kill -KILL $(pgrep --oldest --full '^sdocker-keeper {job}')")
    # The job may have ended with its keeper.
    user.run(f"scancel --signal=KILL {job}")
    user.wait_job(job)


def test_epilog_removes_only_its_jobs_files_and_needs_no_sdockerd(user, other):
    versions.require_sites_keepers()
    bystander = other.start(HOLD.format(1))
    spared = bystander.expect(r"job (\d+)\.")[1]
    number = user.start(HOLD.format(1)).expect(r"job (\d+)\.")[1]
    with without("sdockerd"):
        kill_keeper(user, number)
        assert not left_by(number) and len(left_by(spared)) == 2
        assert bystander.finish() == 0


def test_a_missed_epilog_leaks_nothing(user, root):
    versions.require_sites_keepers()
    with overrides.replaced("/etc/sdocker/epilog", "#!/bin/sh", mode=0o755):
        number = user.start(HOLD.format(1)).expect(r"job (\d+)\.")[1]
        with without("sdockerd"):
            kill_keeper(user, number)
            assert len(left_by(number)) == 2
            root.out(f"touch --date='-2 hours' /run/sdocker/jobs/{number}")
        driving.until(lambda: not left_by(number), "the sweep")
        cleanup.settle()


def test_a_reboot_leaks_nothing(user, root):
    versions.require_sites_keepers()
    with overrides.replaced("/etc/sdocker/epilog", "#!/bin/sh", mode=0o755):
        number = user.start(HOLD.format(1)).expect(r"job (\d+)\.")[1]
        with without("sdockerd"):
            kill_keeper(user, number)
            root.out("rm -r /run/sdocker")
            assert left_by(number)
    driving.until(lambda: not left_by(number), "the sweep")
    assert user.out("srun sdocker run lab/busybox echo again") == "again"


@pytest.mark.skipif(cgroups.is_v2(), reason="with cgroup v2, Slurm kills whatever is in a step's cgroup")
@pytest.mark.parametrize("run", ["sdocker run lab/busybox", ""])
def test_a_cgroup_that_was_busy_when_its_job_ended_is_removed(user, run):
    """The stand-in is for a keeper that enters after Slurm's last kill. The control has no container."""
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
    """With no device filter, only the job's indices can bound what its container gets."""
    look = "srun --gres=gpu:2 env -u SLURM_STEP_GPUS sdocker run lab/debian sh -c 'echo /dev/nvidia[0-9]'"
    with overrides.reconfigured("/etc/slurm/cgroup.conf", lambda text: text.replace("Devices=yes", "Devices=no")):
        other.start(HOLD.format(1)).expect("job")
        with_prolog = user.out(look)
        with overrides.replaced("/etc/sdocker/prolog", "#!/bin/sh", mode=0o755):
            assert user.out(look) == with_prolog == "/dev/nvidia0 /dev/nvidia3"
            assert user.out(look.replace("env -u SLURM_STEP_GPUS", "")) == with_prolog
