"""The soak's crashes: kills a daemon or the FUSE servers of a node now and then, and starts the daemon again."""

import collections
import contextlib
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

from . import cleanup, driving, nodes
from .settings import NODES

CRASH_SECONDS = (10, 30)
CONTAINERS = "/var/lib/docker/containers"
CTR = ("ctr", "--address=/run/docker/containerd/containerd.sock", "--namespace=moby")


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


def _cgroups_of(container):
    return [Path(path) for path in cleanup.leftovers() if path.startswith("/sys/") and path.endswith(container)]


def _dockers_mounts(node):
    """Of containers' layers. sdocker makes none there."""
    points = (line.split()[4] for line in Path(f"/proc/{nodes.init_pid(node)}/mountinfo").read_text().splitlines())
    return {point for point in points if point.startswith("/var/lib/docker/overlay2/")}


def _remove_forgotten(node, container):
    """Says whether anything was left. It must hold nothing of a job, or of sdocker's."""
    cgroups, directory = _cgroups_of(container), nodes.path(node, f"{CONTAINERS}/{container}")
    for pid in {pid for cgroup in cgroups for pid in (cgroup / "cgroup.procs").read_text().split()}:
        command = Path(f"/proc/{pid}/cmdline").read_text()
        assert command == "runc\0init\0", f"{command!r} still runs in {container}, which Docker has forgotten"
    was_left = bool(cgroups) or directory.exists()
    subprocess.run(nodes.command([*CTR, "task", "rm", "--force", container], node, "root"), capture_output=True)
    for cgroup in _cgroups_of(container):
        cgroup.rmdir()
    shutil.rmtree(directory, ignore_errors=True)
    return was_left


class Crashes:
    def __init__(self):
        self.counts, self.spans, self._dice = collections.Counter(), [], random.Random(0)
        # The containers that a node's dockerd had when it was killed, and how many of those it left behind.
        self._at_kills, self.forgotten = collections.defaultdict(set), 0
        self._mounts_at_kills = collections.defaultdict(set)

    def _one(self, job):
        victim = self._dice.choice(["sdockerd", "dockerd", "slurmd", "squashfuse_ll"])
        node, span = self._dice.choice([*NODES]), [time.monotonic(), float("inf")]
        self.spans.append(span)
        if victim == "squashfuse_ll":
            subprocess.run(nodes.command(["pkill", "-KILL", "-x", victim], node, "root"))
        else:
            with _no_job_starting(node, job) if victim == "slurmd" else contextlib.nullcontext():
                driving.service("kill", victim, node=node)
                if victim == "dockerd":
                    self._at_kills[node].update(os.listdir(nodes.path(node, CONTAINERS)))
                    self._mounts_at_kills[node] |= _dockers_mounts(node)
                driving.service("start", victim, node=node)
        span[1] = time.monotonic() + 1
        self.counts[victim] += 1

    def until(self, done):
        with _allocation() as job:
            while not done.wait(self._dice.uniform(*CRASH_SECONDS)):
                self._one(job)

    def were_since(self, start):
        return any(end > start for _, end in self.spans)

    def remove_what_docker_forgot(self):
        """Killed halfway through a create or a start, dockerd leaves a directory, a mount, cgroups or `runc init`.

        It does so without sdocker too, and then doesn't list that container, so no client of Docker's can remove it.
        """
        while self._at_kills:
            node, containers = self._at_kills.popitem()
            driving.until(lambda node=node: not cleanup.containers(node), "the jobs' containers to go")
            listed = nodes.admin(node, "docker", "ps", "--all", "--quiet", "--no-trunc").split()
            self.forgotten += sum(_remove_forgotten(node, each) for each in containers - {*listed})
            for point in self._mounts_at_kills.pop(node) & _dockers_mounts(node):
                if any(f" {point} " in entry for entry in cleanup.leftovers()):
                    nodes.admin(node, "umount", point)
                    self.forgotten += 1
