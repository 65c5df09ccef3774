"""Removes what ended jobs have left."""

import contextlib
import glob
import os
import signal
import time
from collections.abc import Callable, Sequence

from ..common.files import write_file
from ..slurm import cgroups
from ..slurm.jobs import JobWatch
from ..wire import site
from ..wire.config import Config
from . import directories
from .policy import Policy

THOROUGH_SECONDS = 60
PROLOG_SECONDS = 120


def note(socket_path: str, directory: str, job_cgroups: Sequence[str]) -> None:
    """Notes what a keeper may leave, a path on each line. The epilog reads the first."""
    text = "".join(f"{path}\n" for path in (directory, *job_cgroups))
    write_file(f"{directories.NOTES}/{os.path.basename(socket_path)}", os.fsencode(text), 0o600)


def _noted_keepers() -> list[str]:
    """Returns their names, each of which is JOB.UID.GID."""
    return [name for name in os.listdir(directories.NOTES) if not name.startswith(".")]


def _job_of(name: str) -> int:
    return int(name.partition(".")[0])


def _remove_cgroups(top: str) -> bool:
    """Returns whether the job's cgroups are gone.

    Slurm tries only once, and misses a keeper that entered just after its last signal, or a cgroup that we made.
    """
    for directory in cgroups.tree(f"{top}/step_extern"):
        for pid in cgroups.pids(directory):
            with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb") as process:
                if pid in cgroups.pids(directory):
                    signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
    for directory in reversed([*cgroups.tree(top)]):
        with contextlib.suppress(OSError):
            os.rmdir(directory)
    return not os.path.exists(top)


def _remove_keeper(name: str, directory: str) -> None:
    socket_path = f"{site.KEEPERS}/{name}"
    note_path = f"{directories.NOTES}/{name}"
    # A requeued job has the same number, and may be starting its keeper.
    with open(directories.lock(socket_path), "rb"):
        if JobWatch().has_steps(_job_of(name)):
            return
        noted, *job_cgroups = cgroups.read(note_path).split("\n")
        # Those that are still busy are tried again.
        are_gone = [_remove_cgroups(top) for top in job_cgroups]
        directories.remove(directory or noted)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(socket_path)
        if all(are_gone):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(note_path)


def _remove_unnoted(config: Config) -> None:
    """The notes are lost when the node boots."""
    prefix = f"{directories.work(config)}/{directories.KEEPER_PREFIX}"
    for path in glob.glob(f"{glob.escape(prefix)}[0-9]*.[0-9]*.[0-9]*"):
        name = path.removeprefix(prefix)
        if not os.path.exists(f"{directories.NOTES}/{name}"):
            _remove_keeper(name, path)


def _remove_prolog_records() -> None:
    """A site may run the prolog without the epilog. A record is written before the job's first step starts."""
    for path in glob.glob(f"{site.RUN}/jobs/[0-9]*"):
        with contextlib.suppress(FileNotFoundError):
            is_old = os.stat(path).st_mtime < time.time() - PROLOG_SECONDS
            if is_old and not JobWatch().has_steps(int(os.path.basename(path))):
                os.unlink(path)


class Schedule:
    """Tells the server when a fork has something to sweep. Looking costs it a few small reads for each keeper."""

    def __init__(self) -> None:
        self._jobs = JobWatch()
        self._next_thorough = 0.0

    def due(self, policy: Policy) -> Callable[[], None] | None:
        ended = [name for name in _noted_keepers() if not self._jobs.has_steps(_job_of(name))]
        is_thorough = time.monotonic() >= self._next_thorough
        if is_thorough:
            self._next_thorough = time.monotonic() + THOROUGH_SECONDS

        def sweep() -> None:
            for name in ended:
                _remove_keeper(name, "")
            if is_thorough:
                _remove_unnoted(policy.last_valid)
                _remove_prolog_records()

        return sweep if ended or is_thorough else None
