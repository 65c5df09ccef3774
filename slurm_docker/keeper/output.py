"""Saves what a command has left below the path of the user's home, which inside was no mount of the real one."""

import contextlib
import functools
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterator, Sequence

from ..common import forks
from ..common.errors import SdockerError
from ..rootfs import changes
from ..rootfs.namespaces import Namespaces
from ..slurm import steps
from ..wire.operations import CHANGED
from .container import Container
from .storage import Files

DIRECTORY = "sdocker-output"
RESCUE_SECONDS = 0.2
_real = functools.cache(os.path.realpath)


def _unsaved(files: Files, insides: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yields each file's path in the upper directory, its name below the home, and its version."""
    upper = os.path.realpath(f"{files.directory}/upper")
    for inside in insides:
        # A link on the way would lead out of the container's changes.
        if os.path.realpath(upper + inside) != upper + inside:
            continue
        # Settings and caches don't count.
        for kind, entry in changes.of_directory(upper + inside, skips_hidden=True):
            name = os.fsdecode(entry)
            if kind != CHANGED or "__pycache__" in name.split("/") or f"{inside[1:]}/{name}" in files.traces:
                continue
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path := f"{upper}{inside}/{name}")
                version = f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
                if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and files.saved.get(path) != version:
                    yield path, name, version


def _copy_one(path: str, target: str) -> None:
    """A copy that is cut short must neither pass for the file, nor replace an earlier copy."""
    os.makedirs(directory := os.path.dirname(target), exist_ok=True)
    # An earlier copy of a link may be on the way by now.
    if os.path.realpath(directory) != directory:
        raise OSError(0, f"{directory} is a link")
    with contextlib.suppress(FileNotFoundError):
        shutil.copy2(path, partial := f"{directory}/partial-{os.urandom(6).hex()}", follow_symlinks=False)
        os.rename(partial, target)


def _copy(files: Files, insides: Sequence[str], destination: str, namespaces: Namespaces) -> forks.Answer:
    """For a child. Answers with the versions that it has copied."""
    namespaces.enter_stage()
    versions = {}
    with forks.doing(f"copy them to {destination}", ""):
        for path, name, version in _unsaved(files, insides):
            os.makedirs(destination, 0o700, exist_ok=True)
            _copy_one(path, f"{_real(destination)}/{name}")
            versions[path] = version
    return forks.Answer(versions)


def save(container: Container, files: Files, namespaces: Namespaces) -> str:
    """Copies what has not been copied yet. Returns the line to tell the user, unless they have had it."""
    home = namespaces.user.home
    if not home.strip("/"):
        return ""
    shown = container.built.home if container.plan.identity.home == home else ""
    insides = [*dict.fromkeys(filter(None, (shown, os.path.normpath(home), _real(home))))]
    # No other container has this name, so nothing is overwritten.
    destination = f"{home}/{DIRECTORY}/{container.plan.allocation.job}-{container.id[:12]}"
    line = f"{home} was not mounted, so the files that the command wrote there are in {destination}"
    with files.output_lock:
        # Only the child can look into a directory of the range's.
        with contextlib.suppress(PermissionError):
            if not any(_unsaved(files, insides)):
                return ""
        work = functools.partial(_copy, files, insides, destination, namespaces)
        try:
            copied = forks.call(work, namespaces.users, namespaces.stage, seconds=None).result
        except SdockerError as error:
            line = f"error: the command wrote files below {home}, which was not mounted, and we {error.message}"
        else:
            files.saved |= copied
            if not copied:
                return ""
        is_news = line != container.output_line
        container.output_line = line
    return line if is_news else ""


def save_running(containers: Sequence[Container], namespaces: Namespaces) -> None:
    for container in containers:
        files = container.files
        if container.state == "running" and files and (line := save(container, files, namespaces)):
            container.tell(line)


def start_rescue(container: Container, namespaces: Namespaces) -> None:
    """For a task's SIGTERM. The SIGKILL that ends a slow command ends us too, so we copy while the command runs."""

    def repeat() -> None:
        deadline = time.monotonic() + steps.kill_wait()
        while container.state == "running" and time.monotonic() < deadline:
            save_running([container], namespaces)
            time.sleep(RESCUE_SECONDS)
        container.rescue_lock.release()

    if container.rescue_lock.acquire(blocking=False):
        threading.Thread(target=repeat, daemon=True).start()
