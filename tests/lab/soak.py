"""Many mixed jobs, with random cancels and crashes, on a node that an admin has set up and on one with no admin.

It fails if a result is wrong, anything is left, a node drains, sdockerd grows, or a store lacks what a job wrote.
"""

import collections
import contextlib
import random
import re
import secrets
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from . import cleanup, driving, nodes, overrides, soak_data, soak_jobs
from .crashes import BARE, KEEPER, SITE, Crashes
from .settings import NODES, USERS, LabError
from .soak_jobs import NEXT_RUN, ROUNDS

AT_ONCE = 10
CANCELLED = 0.4
# A daemon that is killed can't show growth, so the last two rounds have no crashes.
CRASHING_ROUNDS = ROUNDS - 2
PROGRESS_JOBS = 50
# What a user has on a node for all of their jobs: the keepers' lock, and direct mode's directories.
FOR_ALL_JOBS = ("step", "cache", "calls", "locks")
API_LOST = "error during connect|Cannot connect to the Docker daemon|error waiting for container"


def _is_right(job, done):
    pattern = job.kind.output.replace("NAME", job.name)
    return done.returncode == job.kind.status and re.fullmatch(pattern, done.stdout.strip(), re.DOTALL)


def _fault_in_crash(job, done, killed):
    """Returns what is wrong with the way in which a job has failed."""
    # Slurm loses a job's output and status with its daemon.
    if "slurmd" in killed:
        return ""
    if done.returncode == 0:
        return "it claims success"
    if not re.search(f"sdocker: error: |Error response from daemon|{API_LOST}", done.stderr):
        return "it names no cause"
    # Between two commands there is no task to tell, and a client of the API sees only that its server has gone.
    if killed == [KEEPER] and not re.search(f"keeper|No such container|{API_LOST}", done.stderr):
        return "it does not name the keeper"
    if job.kind.script and len(killed) == 1 and NEXT_RUN not in done.stderr:
        return "its next run failed too"
    return ""


def _footprint():
    """sdockerd's descriptors, threads and resident KiB."""
    process = nodes.path(SITE, f"/proc/{driving.service('pid', 'sdockerd', node=SITE)}")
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


def _killed_keepers_files(user):
    """Where no sdockerd removes those, the user's next start does."""
    found = []
    for node in NODES:
        user.out(f"srun --quiet --nodelist={node} sdocker run stored true", node)
        for top in ("tmp", "var/tmp", "dev/shm"):
            paths = nodes.path(node, f"/{top}/sdocker-{user.uid}").glob("*")
            found += [f"{node}:/{top}: {path.name}" for path in paths if path.name not in FOR_ALL_JOBS]
    return found


class Soak:
    def __init__(self, users, count):
        self.users = users
        self.jobs = [*map(soak_jobs.job, range(count))]
        self.crashes = Crashes()
        self.outcomes = {}
        self.faults = []
        self._began = time.monotonic()
        # How long each kind took last, so that a cancel can come at any moment of it on any machine.
        self._seconds = collections.defaultdict(lambda: 2)

    def say(self, text):
        print(f"{(time.monotonic() - self._began) / 60:5.1f} min  {text}", flush=True)

    def fault(self, text):
        self.faults.append(text)
        self.say(f"FAULT: {text}")

    def _judge(self, job, done, is_cancelled, killed):
        fault = ""
        if "Traceback" in done.stderr or "the keeper failed" in done.stderr:
            outcome, fault = "wrong", "it shows an internal error"
        elif _is_right(job, done):
            outcome = "right"
        elif is_cancelled:
            outcome = "cancelled"
        elif killed:
            outcome, fault = "ended by a kill", _fault_in_crash(job, done, killed)
        else:
            outcome, fault = "wrong", "nothing disturbed it"
        shown = f"{job.name} ({job.kind.name}) of {job.user} on {job.node}, after kills of {killed}"
        shown += f", gave {done.returncode} and {done.stdout!r}, and said {done.stderr!r}"
        if fault:
            self.fault(f"{shown}: {fault}")
            return "wrong"
        if outcome == "ended by a kill":
            self.say(shown)
        return outcome

    def _run_job(self, job):
        dice, start = random.Random(f"cancel {job.number}"), time.monotonic()
        line = job.line()
        is_cancelled = dice.random() < CANCELLED
        if is_cancelled:
            signal = dice.choice(["", "--signal=KILL"])
            delay = dice.uniform(0.05, self._seconds[job.kind.name])
            line = f"{line} & sleep {delay:.2f}; scancel {signal} --name={job.name}; wait $!"
        try:
            done = self.users[job.user].run(line, job.node)
        except subprocess.TimeoutExpired as error:
            self.fault(f"{job.name} ({job.kind.name}) of {job.user} on {job.node} hangs, and said {error.stderr!r}")
            self.users[job.user].run(f"scancel --name={job.name}")
            return "wrong"
        if not is_cancelled:
            self._seconds[job.kind.name] = min(time.monotonic() - start, 10)
        return self._judge(job, done, is_cancelled, self.crashes.met_by(job.name, job.nodes, start))

    def _progress(self):
        outcomes = dict(collections.Counter(self.outcomes.values()))
        self.say(f"{len(self.outcomes)} jobs: {outcomes}; killed {dict(self.crashes.counts)}")

    def _run_round(self, index):
        done, jobs = threading.Event(), self.jobs[index::ROUNDS]
        with ThreadPoolExecutor(AT_ONCE) as pool, ThreadPoolExecutor(1) as killer:
            crashed = killer.submit(self.crashes.until, done) if index < CRASHING_ROUNDS else None
            try:
                for job, outcome in zip(jobs, pool.map(self._run_job, jobs), strict=True):
                    self.outcomes[job] = outcome
                    if len(self.outcomes) % PROGRESS_JOBS == 0:
                        self._progress()
            finally:
                done.set()
                if crashed:
                    crashed.result()

    @contextlib.contextmanager
    def _noting_faults(self):
        try:
            yield
        except (AssertionError, subprocess.TimeoutExpired) as error:
            self.fault(str(error))

    def _check_idle(self):
        with self._noting_faults():
            cleanup.settle()
            cleanup.await_sweep()
            driving.until(lambda: not _users_processes(), lambda: f"these to end: {_users_processes()}")
        for user in self.users.values():
            with self._noting_faults():
                assert not (left := _partial_files(user)), f"{user.name}'s store has partial files: {left}"
            with self._noting_faults():
                assert not (left := _killed_keepers_files(user)), f"{user.name}'s keepers have left {left}"

    def _check_stores(self):
        finished = {job for job, outcome in self.outcomes.items() if outcome == "right"}
        compared = collections.Counter()
        earlier_faults = len(self.faults)
        for user in self.users.values():
            with self._noting_faults():
                counts, faults = soak_data.compare(user, self.jobs, finished)
                compared += counts
                for text in faults:
                    self.fault(text)
        self.say(f"compared {dict(compared)}, written by {sum(bool(job.holder) for job in finished)} finished jobs")
        self._check_idle()
        # The stores are evidence.
        if len(self.faults) > earlier_faults:
            return
        for user in self.users.values():
            with self._noting_faults():
                assert not (left := soak_data.left_after_removal(user)), f"{user.name}'s emptied store has {left}"

    def run(self):
        kinds = collections.Counter(job.kind.name for job in self.jobs)
        self.say(f"{sum(job.node == BARE for job in self.jobs)} of these have no admin: {dict(kinds)}")
        sizes = []
        for index in range(ROUNDS):
            self._run_round(index)
            self._check_idle()
            # The sweeper has a descriptor or two open now and then.
            sizes.append(min(_footprint() for _ in range(20)))
            self.say("round {} is over; sdockerd has {} descriptors, {} threads, {} KiB".format(index + 1, *sizes[-1]))
        if any(now > before * slack for before, now, slack in zip(*sizes[-2:], (1, 1, 1.1), strict=True)):
            self.fault("sdockerd has grown")
        self._check_stores()
        self._progress()


def run(jobs):
    directory = f"soak-{secrets.token_hex(4)}"
    users = {name: driving.User(name, directory, "export SDOCKER_STORE=$PWD/store") for name in soak_jobs.USERS}
    for user in users.values():
        soak_jobs.prepare(user)
        soak_data.prepare(user)
    soak = Soak(users, jobs)
    with overrides.nothing_installed(BARE):
        soak.run()
    if soak.faults:
        raise LabError(f"the soak has found {len(soak.faults)} faults; its files are in each user's {directory}")
    for user in users.values():
        shutil.rmtree(user.files)
