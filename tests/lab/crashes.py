"""The soak's crashes: now and then kills a keeper, a FUSE server, or a daemon, which it starts again."""

import collections
import contextlib
import random
import subprocess
import time

from . import driving, nodes
from .settings import NODES

CRASH_SECONDS = (10, 30)
RETRY_SECONDS = 0.3
PROCESSES = ("sdocker-keeper", "sdocker-worker", "squashfuse_ll")
DAEMONS = ("sdockerd", "slurmd")


def _kill_one(node, name, dice):
    """Kills one of the node's processes of this name. Returns whether there was one."""
    listed = (line.split(None, 1) for line in nodes.admin(node, "ps", "-eo", "pid=,comm=").splitlines())
    pids = [pid for pid, command in listed if command == name]
    if not pids:
        return False
    kill = nodes.command(["kill", "-KILL", dice.choice(pids)], node, "root")
    return subprocess.run(kill, capture_output=True).returncode == 0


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
        self.spans = []
        self._dice = random.Random(0)
        self._victims = collections.deque([*PROCESSES, *DAEMONS])

    def _one(self, job):
        """Kills the victim whose turn it is. Returns whether it was there."""
        victim = self._victims[0]
        node = self._dice.choice([*NODES])
        span = [time.monotonic(), float("inf")]
        self.spans.append(span)
        if victim in DAEMONS:
            with _no_job_starting(node, job) if victim == "slurmd" else contextlib.nullcontext():
                driving.service("kill", victim, node=node)
                driving.service("start", victim, node=node)
        elif not _kill_one(node, victim, self._dice):
            self.spans.remove(span)
            return False
        span[1] = time.monotonic() + 1
        self.counts[victim] += 1
        self._victims.rotate(-1)
        return True

    def until(self, done):
        """The first comes early, so that a short soak has crashes too."""
        with _allocation() as job:
            seconds = RETRY_SECONDS
            while not done.wait(seconds):
                seconds = self._dice.uniform(*CRASH_SECONDS) if self._one(job) else RETRY_SECONDS

    def were_since(self, start):
        return any(end > start for _, end in self.spans)
