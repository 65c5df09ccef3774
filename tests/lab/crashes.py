"""The soak's crashes: now and then kills a keeper, a FUSE server, or a daemon, which it starts again."""

import collections
import contextlib
import itertools
import math
import random
import re
import subprocess
import threading
import time

from . import driving, nodes
from .settings import NODES

CRASH_SECONDS = (0.5, 3)
RETRY_SECONDS = 0.2
# A victim that is not there for this long is passed over.
SEARCH_SECONDS = 3
SITE, BARE = NODES
KEEPER = "sdocker-keeper"
PROCESSES = [(name, node) for name in (KEEPER, "squashfuse_ll", "sdocker-worker") for node in NODES]
# No job can start while slurmd is killed, so its turn is rare.
TURNS = [turn for node in NODES for turn in (*[*PROCESSES, ("sdockerd", SITE)] * 12, ("slurmd", node))]


def _jobs_by_pid(node, name):
    """Returns the job of each of the node's processes of this name, apart from their own forks."""
    found, parents = {}, {}
    for process in nodes.path(node, "/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_named = (process / "comm").read_text() == f"{name}\n"
            if is_named and (job := re.search(r"/job_(\d+)/", (process / "cgroup").read_text())):
                parents[process.name] = (process / "stat").read_text().rpartition(")")[2].split()[1]
                found[process.name] = job[1]
    return {pid: job for pid, job in found.items() if parents[pid] not in found}


@contextlib.contextmanager
def _allocation():
    """A job on every node that outlasts the kills. One that ends during a kill blocks its node for a minute."""
    nodes.admin("node1", "salloc", "--quiet", "--no-shell", f"--nodes={len(NODES)}", "--job-name=crashes")
    job = nodes.admin("node1", "squeue", "--noheader", "--name=crashes", "--format=%i").strip()
    try:
        yield job
    finally:
        nodes.admin("node1", "scancel", job)


@contextlib.contextmanager
def _no_job_starting(node, job):
    """Slurm itself drains a node whose slurmd is killed during a job's prolog, or before it has saved the job's record.

    It saves the records of all its jobs whenever it launches a step, here one of `job`.
    """

    def partition(state):
        nodes.admin("node1", "scontrol", "update", "partitionname=main", f"state={state}")

    partition("down")
    try:
        driving.until(lambda: "Prolog" not in nodes.admin("node1", "squeue", "--format=%r"), "the prologs to end")
        nodes.admin("node1", "srun", f"--jobid={job}", "--nodes=1", f"--nodelist={node}", "--chdir=/", "true")
        yield
    finally:
        partition("up")


class Crashes:
    def __init__(self):
        self.counts = collections.Counter()
        self._dice = random.Random(0)
        self._turns = itertools.cycle(TURNS)
        # Held from a process's kill until that is noted.
        self._lock = threading.Lock()
        # The processes that each job has lost, by its name.
        self._lost = collections.defaultdict(list)
        # For each kill of a daemon, its name, its node, and the time at which it was back.
        self._outages = []

    def _kill_process(self, name, node):
        """Returns whether there was one."""
        jobs = _jobs_by_pid(node, name)
        if not jobs:
            return False
        pid = self._dice.choice([*jobs])
        with self._lock:
            if subprocess.run(nodes.command(["kill", "-KILL", pid], node, "root"), capture_output=True).returncode:
                return False
            job = nodes.admin("node1", "squeue", "--noheader", "--states=all", f"--jobs={jobs[pid]}", "--format=%j")
            self._lost[job.strip()].append(name)
        return True

    def _kill_daemon(self, name, node, job):
        with _no_job_starting(node, job) if name == "slurmd" else contextlib.nullcontext():
            outage = [name, node, math.inf]
            self._outages.append(outage)
            driving.service("kill", name, node=node)
            driving.service("start", name, node=node)
            outage[2] = time.monotonic()

    def _take_turn(self, job, done):
        name, node = next(self._turns)
        if (name, node) not in PROCESSES:
            self._kill_daemon(name, node, job)
            self.counts[name] += 1
            return
        deadline = time.monotonic() + SEARCH_SECONDS
        while not self._kill_process(name, node):
            if done.wait(RETRY_SECONDS) or time.monotonic() > deadline:
                return
        self.counts[name] += 1

    def until(self, done):
        with _allocation() as job:
            while not done.wait(self._dice.uniform(*CRASH_SECONDS)):
                self._take_turn(job, done)

    def met_by(self, job_name, its_nodes, start):
        """Returns the names of what was killed of a job's own, and of its nodes' daemons since its start."""
        daemons = [name for name, node, end in self._outages if node in its_nodes and end > start]
        with self._lock:
            return [*self._lost[job_name], *daemons]
