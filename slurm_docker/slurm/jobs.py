"""Whether a job or a step's tasks still go on, asking the node before the controller."""

import glob
import os
import re
import time

from . import cgroups, controller


def _jobs_of(process: str) -> list[int]:
    # Not by the owner of these files, which is root for any process that can't be dumped.
    if cgroups.read(f"{process}/comm") == "slurmstepd" and "\nUid:\t0\t" in cgroups.read(f"{process}/status"):
        return [*map(int, re.findall(r"\[(\d+)\.", cgroups.read(f"{process}/cmdline")))]
    return []


def _parent_and_group(pid: int) -> list[int]:
    return [*map(int, cgroups.read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:3])]


def has_other_tasks(step_cgroup: str, pid: int) -> bool:
    """Whether the step has a task here besides the node's first, in whose process group `pid` is.

    slurmstepd forks them all into that group before any runs, except with --pty. A plugin's daemons are not in it.
    """
    first = os.getpgid(pid)
    of_a_task = _parent_and_group(first)
    others = (other for directory in cgroups.tree(step_cgroup) for other in cgroups.pids(directory) if other != first)
    return bool(of_a_task) and of_a_task in map(_parent_and_group, others)


class JobWatch:
    """For one thread, which asks again and again."""

    def __init__(self) -> None:
        # For each job, the directory in /proc at which one of its slurmstepds was last seen.
        self._stepds: dict[int, str] = {}
        # For a job with no process here: since when, and when to ask the controller next.
        self._idle: dict[int, tuple[float, float]] = {}

    def has_steps(self, job: int) -> bool:
        """Whether the job has a slurmstepd on this node. Reading all of /proc every time would disturb the jobs."""
        if job not in self._stepds or job not in _jobs_of(self._stepds[job]):
            self._stepds = {found: process for process in glob.glob("/proc/[0-9]*") for found in _jobs_of(process)}
        return job in self._stepds

    def runs_here(self, job: int, step_cgroup: str) -> bool:
        """`step_cgroup` is that of any of the job's steps, if one is known."""
        return cgroups.is_populated(os.path.dirname(step_cgroup)) if step_cgroup else self.has_steps(job)

    def has_ended(self, job: int, step_cgroup: str) -> bool:
        """Without an extern step, only the controller knows if another step may come."""
        if self.runs_here(job, step_cgroup):
            self._idle.pop(job, None)
            return False
        since, due = self._idle.setdefault(job, (time.monotonic(), time.monotonic() + 1))
        if time.monotonic() < due:
            return False
        if controller.has_ended(job):
            return True
        self._idle[job] = since, time.monotonic() + min(time.monotonic() - since, 60)
        return False

    def keep_only(self, jobs: set[int]) -> None:
        self._idle = {job: times for job, times in self._idle.items() if job in jobs}
