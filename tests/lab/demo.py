"""A newcomer with no admin, and `docker run` beside `sdocker run` in the same three jobs. Every result is real."""

import re
import secrets
import shutil
import subprocess
import textwrap
import time

from . import cleanup, driving, nodes, overrides

GPU = r"GPU-(\w{4})"
SRUN = ["srun", "--nodelist=node1"]
# docker1 may use Docker directly; user1 may not, and needs no such right for sdocker.
SIDES = [("docker1", ["docker", "run", "--rm"]), ("user1", ["sdocker", "run", "--rm"])]
DOCKER_PY = """
import docker
print(docker.from_env().containers.run("mine", "echo hello from docker-py", remove=True).decode())
"""
NEWCOMERS_LINES = [
    "srun docker run mine true",
    "srun --gres=gpu:1 sdocker run --rm --gpus all mine nvidia-smi -L",
    "srun sdocker run -u 0 -e WHO=newcomer mine sh -c 'echo $WHO is $(id -un)'",
    "srun sdocker as-docker python harness.py",
]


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


def _newcomer():
    """user2 has no range of ids and may not use Docker, and sdockerd is away."""
    # The Python there has docker-py.
    setup = "export SDOCKER_STORE=$PWD/store PATH=/opt/sdocker/bin:$PATH"
    user = driving.User("user2", f"demo-{secrets.token_hex(4)}", setup)
    try:
        user.write("harness.py", DOCKER_PY)
        user.out("sdocker tag lab/debian mine")
        # An earlier job needs its epilog.
        driving.cancel_jobs()
        with overrides.no_admin():
            for line in NEWCOMERS_LINES:
                done = user.run(line.replace("srun", "srun --quiet --nodelist=node1"))
                first = (done.stdout or done.stderr).partition("\n")[0]
                print(f"$ {line}\n    {textwrap.shorten(first, 76, placeholder=' ...')}", flush=True)
    finally:
        shutil.rmtree(user.files)


def show():
    print("Real Slurm and Docker, on a node with 4 simulated GPUs.\n")
    print("A newcomer, with no admin, no root and no access to Docker:", flush=True)
    _newcomer()
    print("pyxis and Apptainer take no `docker run` line, and serve no Docker API.\n")
    print(f"  {'srun ... docker run':40}srun ... sdocker run")
    for title, scene in (
        ("Two jobs at once, each with --gres=gpu:1, run nvidia-smi", _gpus),
        ("A job with --mem=256M touches 512 MB", _memory),
        ("A job is ended with scancel --signal=KILL", _cancel),
    ):
        print(f"\n{title}", flush=True)
        for left, right in zip(*(scene(*side) for side in SIDES), strict=True):
            print(f"  {left:40}{right}", flush=True)
