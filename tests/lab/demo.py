"""Plain `docker run` and `sdocker run` in the same three jobs, and a run with no admin. Every line is a real result."""

import re
import secrets
import shutil
import subprocess
import time

from . import cleanup, driving, nodes, overrides

GPU = r"GPU-(\w{4})"
SRUN = ["srun", "--nodelist=node1"]
# docker1 may use Docker directly; user1 may not, and needs no such right for sdocker.
SIDES = [("docker1", ["docker", "run", "--rm"]), ("user1", ["sdocker", "run", "--rm"])]


def _start(user, *argv):
    return subprocess.Popen(
        nodes.command(argv, user=user),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _gpus(user, run):
    script = "nvidia-smi -L; sleep 3"
    jobs = [_start(user, *SRUN, "--gres=gpu:1", *run, "--gpus", "all", "lab/debian", "sh", "-c", script) for _ in "AB"]
    seen = [re.findall(GPU, job.communicate()[0]) for job in jobs]
    return [f"job {name} sees GPU {' '.join(gpus) or 'none'}" for name, gpus in zip("AB", seen, strict=True)]


def _memory(user, run):
    hog = ["dd", "if=/dev/zero", "of=/dev/null", "bs=512M", "count=1"]
    job = _start(user, *SRUN, "--mem=256M", *run, "lab/debian", *hog)
    verdict = re.search(r"task 0: (.*)", job.communicate()[0])
    return [f"srun says: {verdict[1]}" if job.returncode and verdict else "takes all 512 MB, unnoticed"]


def _is_sleeping():
    return "sleep 612" in nodes.admin("node1", "ps", "-eo", "args=").splitlines()


def _cancel(user, run):
    before = set(cleanup.containers())
    job = _start(user, *SRUN, "--job-name=demo", *run, "lab/debian", "sleep", "612")
    driving.until(_is_sleeping, "the container to start")
    _start(user, "scancel", "--signal=KILL", "--name=demo").communicate()
    job.communicate()
    deadline = time.monotonic() + 3
    while _is_sleeping() and time.monotonic() < deadline:
        time.sleep(0.1)
    verdict = "container still runs" if _is_sleeping() else "container is gone"
    for container in set(cleanup.containers()) - before:
        nodes.admin("node1", "docker", "rm", "--force", container)
    return [verdict]


def _with_no_admin():
    """user2 has no range of ids, and may not use Docker."""
    user = driving.User("user2", f"demo-{secrets.token_hex(4)}", "export SDOCKER_STORE=$PWD/store")
    try:
        user.out("sdocker tag lab/debian mine")
        # The last job needs its epilog.
        driving.cancel_jobs()
        with overrides.no_admin():
            seen = user.out(f"{' '.join(SRUN)} --gres=gpu:1 sdocker run -u 0 mine sh -c 'id -un; nvidia-smi -L'")
    finally:
        shutil.rmtree(user.files)
    return f"is {seen.split()[0]} inside, and sees GPU {' '.join(re.findall(GPU, seen)) or 'none'}"


def show():
    print("Real Slurm and Docker, on a node with 4 simulated GPUs.\n")
    print(f"  {'srun ... docker run':40}srun ... sdocker run")
    for title, scene in (
        ("Two jobs at once, each with --gres=gpu:1, run nvidia-smi", _gpus),
        ("A job with --mem=256M touches 512 MB", _memory),
        ("A job is ended with scancel --signal=KILL", _cancel),
    ):
        print(f"\n{title}", flush=True)
        for left, right in zip(*(scene(*side) for side in SIDES), strict=True):
            print(f"  {left:40}{right}", flush=True)
    print("\nWith no admin, no daemon and no Docker, a job with --gres=gpu:1 runs with -u 0", flush=True)
    print(f"  {'not possible':40}{_with_no_admin()}")
