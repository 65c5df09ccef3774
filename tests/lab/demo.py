"""Plain `docker run` and `sdocker run` in the same three jobs, side by side. Every line is a real result."""

import re
import subprocess
import time

from . import cleanup, nodes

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


def _containers():
    return cleanup.containers()


def _gpus(user, run):
    script = "nvidia-smi -L; sleep 3"
    jobs = [_start(user, *SRUN, "--gres=gpu:1", *run, "--gpus", "all", "lab/debian", "sh", "-c", script) for _ in "AB"]
    seen = [re.findall(r"GPU-(\w{4})", job.communicate()[0]) for job in jobs]
    return [f"job {name} sees GPU {' '.join(gpus) or 'none'}" for name, gpus in zip("AB", seen, strict=True)]


def _memory(user, run):
    hog = ["dd", "if=/dev/zero", "of=/dev/null", "bs=512M", "count=1"]
    job = _start(user, *SRUN, "--mem=256M", *run, "lab/debian", *hog)
    verdict = re.search(r"task 0: (.*)", job.communicate()[0])
    return [f"srun says: {verdict[1]}" if job.returncode and verdict else "takes all 512 MB, unnoticed"]


def _cancel(user, run):
    before = set(_containers())
    job = _start(user, *SRUN, "--job-name=demo", *run, "lab/debian", "sh", "-c", "echo started; sleep 600")
    while job.stdout.readline() not in ("started\n", ""):
        pass
    (container,) = set(_containers()) - before
    _start(user, "scancel", "--signal=KILL", "--name=demo").communicate()
    job.communicate()
    deadline = time.monotonic() + 3
    while container in _containers() and time.monotonic() < deadline:
        time.sleep(0.1)
    if container not in _containers():
        return ["container is gone"]
    nodes.admin("node1", "docker", "rm", "--force", container)
    return ["container still runs"]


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
