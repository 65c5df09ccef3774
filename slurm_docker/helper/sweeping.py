"""Removes what ended jobs have left, and the caches that the node's disk has no room for."""

import contextlib
import glob
import logging
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from ..common.files import write_file
from ..common.units import parse_size
from ..slurm import cgroups
from ..slurm.jobs import JobWatch
from ..wire import site
from ..wire.config import Config
from . import directories
from .policy import Policy

THOROUGH_SECONDS = 60
IDLE_SECONDS = 3600
PROLOG_SECONDS = 120
log = logging.getLogger(__name__)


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


def _size(path: str) -> int:
    done = subprocess.run(["du", "-sx", "--block-size=1", path], capture_output=True, check=False)
    return int(done.stdout.split()[0]) if done.stdout else 0


def _last_use(cache: str) -> float:
    times = [0.0]
    for name in ("names", "partial"):
        with contextlib.suppress(OSError):
            times.append(os.lstat(f"{cache}/{name}").st_mtime)
    return max(times)


def evict_caches(config: Config) -> None:
    """A user's own sdocker keeps a cache within its limit. Root only measures one, and removes it as a whole."""
    top = config.stores.cache_directory
    wanted = parse_size(config.images.evict_below, "images.evict_below")
    # A fetch may be under way, after which its user's sdocker makes room.
    limit = 2 * parse_size(config.stores.cache_per_user, "stores.cache_per_user")
    for cache in sorted(glob.glob(f"{glob.escape(top)}/{site.CACHE_PREFIX}[0-9]*"), key=_last_use):
        is_idle = 0 < _last_use(cache) < time.time() - IDLE_SECONDS
        if (is_idle and shutil.disk_usage(top).free < wanted) or _size(cache) > limit:
            directories.remove(cache)
            log.info("evicted the cache %s", cache)


class Schedule:
    """Tells the server when a fork has something to sweep. Looking costs it a few small reads for each keeper."""

    def __init__(self) -> None:
        self._jobs = JobWatch()
        self._next_thorough = 0.0

    def due(self, policy: Policy) -> Callable[[], None] | None:
        ended = [name for name in _noted_keepers() if not self._jobs.has_steps(_job_of(name))]
        is_thorough = time.monotonic() >= self._next_thorough and policy.is_settled()
        if is_thorough:
            self._next_thorough = time.monotonic() + THOROUGH_SECONDS

        def sweep() -> None:
            for name in ended:
                _remove_keeper(name, "")
            if is_thorough:
                _remove_unnoted(policy.last_valid)
                _remove_prolog_records()
                evict_caches(policy.last_valid)

        return sweep if ended or is_thorough else None
