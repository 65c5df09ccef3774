"""Many mixed jobs, with random cancels and crashes. Fails if anything is left, a node drains, or sdockerd grows."""

import collections
import itertools
import random
import secrets
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from . import cleanup, driving, nodes
from .crashes import Crashes
from .settings import NODES, USERS, LabError

ROUNDS, AT_ONCE = 5, 6
SETUP = """
export SDOCKER_STORE=$PWD/store
commit() { sdocker run --name c -u 0 stored touch /$SLURM_JOB_ID && sdocker commit c made && sdocker run made true; }
named() { srun --container-image=./image.sqsh --container-name=c touch /f && srun --container-name=c test -e /f; }
detached() { sdocker run -d --name d lab/busybox sleep 600 && sdocker exec d true; }
export -f commit named detached
"""
# Each job's weight, its srun arguments, and its status if nothing disturbs it.
JOBS = [
    (8, "sdocker run lab/busybox true", 0),
    (6, "--gres=gpu:1 sdocker run lab/debian nvidia-smi -L", 0),
    (4, "-n3 sdocker run stored sleep 0.5", 0),
    (3, "-N2 -n2 --gpus-per-task=1 sdocker run --tmpfs /t -v /etc:/e:ro lab/debian sleep 1", 0),
    (6, "--container-image=lab/busybox sh -c 'sleep 100 & exit 3'", 3),
    (6, "--container-image=./image.sqsh --container-remap-root sh -c 'touch /f; chown 7 /f; sleep 0.5'", 0),
    (4, "sdocker run -u 0 lab/debian sh -c 'touch /f; chown 7 /f'", 0),
    (3, "sdocker run --network none --read-only lab/busybox missing", 127),
    (2, "sdocker run node1:5000/no/such true", 125),
    (3, "bash -c commit", 0),
    (2, "sdocker run --network bridge lab/busybox true", 0),
    (2, "bash -c named", 0),
    (2, "bash -c detached", 0),
    (2, "-N2 -n2 --mpi=pmix sdocker run lab/openmpi ./app", 0),
    (1, "--mem=1G sdocker with-docker --image lab/busybox docker run --rm lab/busybox true", 0),
    (2, "env SDOCKER_MODE=direct sdocker run lab/busybox true", 0),
]


def _one(users, crashes, seed):
    dice, start = random.Random(seed), time.monotonic()
    ((_, arguments, status),) = dice.choices(JOBS, [weight for weight, _, _ in JOBS])
    # Only docker1 may use direct mode, and user2 has no range for an engine.
    user = users["docker1" if "direct" in arguments or "with-docker" in arguments else dice.choice([*users])]
    srun = f"srun --quiet --time=1 --job-name=soak{seed} {arguments}"
    if "named" in arguments:
        srun = srun.replace("srun", "salloc")
    if dice.random() < 0.4:
        signal = dice.choice(["", "--signal=KILL"])
        user.run(f"{srun} & sleep {dice.uniform(0.05, 1.5):.2f}; scancel {signal} --name=soak{seed}; wait")
        return "cancelled"
    done = user.run(srun)
    if "Traceback" in done.stderr or (done.returncode != status and not crashes.were_since(start)):
        print(f"`{srun}` of {user.name} gave {done.returncode}, not {status}:\n{done.stderr}", flush=True)
        return "wrong"
    return "ran" if done.returncode == status else "failed in a crash"


def _footprint(node):
    """sdockerd's descriptors, threads and resident KiB."""
    process = nodes.path(node, f"/proc/{driving.service('pid', 'sdockerd', node=node)}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return len(list((process / "fd").iterdir())), int(status["Threads"]), int(status["VmRSS"].split()[0])


def _users_processes():
    """Also those of their ranges' ids."""
    lines = (line for node in NODES for line in nodes.admin(node, "ps", "-eo", "uid=,args=").splitlines())
    return [line for line in lines if (uid := int(line.split()[0])) in USERS.values() or uid >= 100000]


def _partial_files(user):
    """A killed writer's files go when the store is next cleaned."""
    for node in NODES:
        user.out("sdocker image prune", node)
    return user.out("find store/partial store/claims -type f 2> /dev/null; true")


def _check_idle(users):
    cleanup.settle()
    cleanup.await_sweep()
    driving.until(lambda: not _users_processes(), lambda: f"these to end: {_users_processes()}")
    for user in users.values():
        driving.until(lambda user=user: not _partial_files(user), f"{user.name}'s partial files to go")


def _batch(users, crashes, seeds, crashing):
    done = threading.Event()
    with ThreadPoolExecutor(AT_ONCE + 1) as pool:
        crashed = pool.submit(crashes.until, done) if crashing else None
        try:
            return [*pool.map(lambda seed: _one(users, crashes, seed), seeds)]
        finally:
            done.set()
            crashed and crashed.result()


def _rounds(users, jobs):
    """A daemon that is killed can't show growth, so the last two rounds have no crashes."""
    crashes, outcomes, sizes = Crashes(), collections.Counter(), []
    for index in range(ROUNDS):
        outcomes.update(_batch(users, crashes, range(index, jobs, ROUNDS), crashing=index < ROUNDS - 2))
        _check_idle(users)
        # The sweeper has a descriptor or two open now and then.
        sizes.append({node: min(_footprint(node) for _ in range(20)) for node in NODES})
        shown = "; ".join(
            f"{node} {fds} descriptors, {n} threads, {kib / 1024:.1f} MiB" for node, (fds, n, kib) in sizes[-1].items()
        )
        print(
            f"{outcomes.total()} jobs: {dict(outcomes)}; killed {dict(crashes.counts)}; nothing left; {shown}",
            flush=True,
        )
    for node, (which, slack) in itertools.product(NODES, enumerate((1, 1, 1.1))):
        if sizes[-1][node][which] > sizes[-2][node][which] * slack:
            raise LabError(f"sdockerd on {node} has grown")
    if outcomes["wrong"]:
        raise LabError(f"{outcomes['wrong']} jobs had a wrong result")


def run(jobs):
    directory = f"soak-{secrets.token_hex(4)}"
    users = {name: driving.User(name, directory, SETUP) for name in ("user1", "user2", "docker1")}
    try:
        for user in users.values():
            user.program("world.c", "mpicc.openmpi", "app")
            user.out("sdocker tag lab/busybox stored; sdocker save -o image.sqsh stored")
        _rounds(users, jobs)
    except (AssertionError, subprocess.TimeoutExpired) as error:
        raise LabError(str(error)) from None
    finally:
        for user in users.values():
            shutil.rmtree(user.files)
