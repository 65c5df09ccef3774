"""Removes a job's cgroups if a process of ours kept Slurm from doing so.

A helper or a monitor can enter a step just after Slurm has killed everything in it. That process ends at once,
but Slurm tries to remove each directory only once.
"""

import contextlib
import os

from ..slurm import cgroups
from ..slurm.jobs import JobWatch


class EnteredCgroups:
    def __init__(self) -> None:
        self._jobs = JobWatch()
        # For each job, the cgroups of one of its tasks.
        self._entered: dict[int, list[cgroups.Cgroup]] = {}

    def note(self, job: int, membership: list[cgroups.Cgroup]) -> None:
        self._entered[job] = membership

    def reap(self) -> None:
        for job, membership in self._entered.copy().items():
            left = cgroups.job_directories(membership)
            if left and (any(map(cgroups.is_populated, left)) or not self._jobs.has_ended(job, "")):
                continue
            # One try is enough, since nothing can enter the cgroups of a job that has ended.
            for directory in left:
                with contextlib.suppress(OSError):
                    for path in reversed([*cgroups.tree(directory)]):
                        os.rmdir(path)
            if self._entered[job] is membership:
                del self._entered[job]
        self._jobs.keep_only({*self._entered.copy()})
