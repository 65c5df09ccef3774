"""Whether a job or a step's tasks still go on on this node."""

import glob
import os
import re

from . import cgroups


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

    def has_steps(self, job: int) -> bool:
        """Whether the job has a slurmstepd on this node. Reading all of /proc every time would disturb the jobs."""
        if job not in self._stepds or job not in _jobs_of(self._stepds[job]):
            self._stepds = {found: process for process in glob.glob("/proc/[0-9]*") for found in _jobs_of(process)}
        return job in self._stepds
