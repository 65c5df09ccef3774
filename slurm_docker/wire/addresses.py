"""Where keepers listen. entry.c has these too."""

import os

from . import site

SITES_KEEPERS = site.KEEPERS
of_sites_keeper = site.keeper_socket
# The scope of a keeper that lasts as long as its job. Any other has its step's name.
JOB = "job"
BATCH = "batch"
# The job's number and the scope of the keeper that serves Apptainer's commands outside any job.
NO_JOB = 0
LOGIN = "login"


def own_directory() -> str:
    return f"/tmp/sdocker-{os.getuid()}"


def of_own_keeper(job: int, scope: str) -> str:
    """Returns its socket's path.

    A user without a range can map only one group, so a task with another needs another keeper.
    """
    return f"{own_directory()}/{job}.{os.getgid()}.{scope}"
