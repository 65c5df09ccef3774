"""The cgroup that a detached command needs in an extern step for which Slurm has made none.

Slurm removes only the cgroups that it made, and leaves a job's directory while there is another below it.
"""

import contextlib
import glob
import os

from ..privileged.process import Process
from ..slurm import cgroups
from ..slurm.jobs import JobWatch

# A link to each cgroup that we made, named JOB-NUMBER.
MADE = "/run/sdocker/cgroups"


def _job_directory(directory: str) -> str:
    return directory.rpartition("/step_extern")[0]


def provide(job: int, wanted: list[cgroups.Cgroup]) -> None:
    for directory in (cgroup.directory for cgroup in wanted if not os.path.isdir(cgroup.directory)):
        os.makedirs(MADE, 0o700, exist_ok=True)
        # The link first, so that nothing is left if we are killed in between.
        with contextlib.suppress(FileExistsError):
            os.symlink(directory, f"{MADE}/{job}-{os.stat(_job_directory(directory)).st_ino}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(directory, 0o755)


def _remove(directory: str) -> None:
    # Without cgroup.kill, which came with Linux 5.14, Slurm doesn't reach these.
    for pid in cgroups.pids(directory):
        with contextlib.closing(Process(pid)) as process:
            if pid in cgroups.pids(directory):
                process.kill()
    for path in reversed(list(cgroups.tree(_job_directory(directory)))):
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(path)


def reap(jobs: JobWatch) -> None:
    for link in glob.glob(f"{MADE}/*"):
        made, job = os.readlink(link), os.path.basename(link).partition("-")[0]
        if not cgroups.is_populated(_job_directory(made), apart_from=made) and not jobs.has_steps(int(job)):
            # One that is still busy is tried again.
            with contextlib.suppress(OSError):
                _remove(made)
                os.unlink(link)
