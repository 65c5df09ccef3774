"""Saves what a command has left below the path of the user's home, which inside was no mount of the real one."""

import contextlib
import functools
import math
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
PAUSE_SECONDS = 0.1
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
    partial = f"{directory}/partial-{os.urandom(6).hex()}"
    try:
        shutil.copy2(path, partial, follow_symlinks=False)
        os.rename(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def _gone(container: Container) -> Iterator[str]:
    """Yields the paths of the files that were copied while the command ran, and that it has removed since."""
    for path in container.copies:
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            yield path


def _copy(container: Container, files: Files, insides: Sequence[str], destination: str) -> forks.Answer:
    """For a child on the stage. Answers with what has gone, each copied file's version and copy, and any failure."""
    copied = {}
    failure = ""
    for path in (gone := [*_gone(container)]):
        with contextlib.suppress(OSError):
            os.unlink(container.copies[path])
            os.rmdir(os.path.dirname(container.copies[path]))
    for path, name, version in _unsaved(files, insides):
        try:
            os.makedirs(destination, 0o700, exist_ok=True)
            _copy_one(path, target := f"{_real(destination)}/{name}")
            copied[path] = version, target
        except OSError as error:
            # A smaller file may still fit, and one that the command has just removed is no loss.
            if os.path.lexists(path):
                failure = f"can't copy {name} to {destination}: {error.strerror}"
    return forks.Answer([gone, copied, failure])


def _note(container: Container, files: Files, gone: Sequence[str], copied: dict[str, tuple[str, str]]) -> None:
    for path in gone:
        del container.copies[path]
        files.saved.pop(path, None)
    for path, (version, target) in copied.items():
        files.saved[path] = version
        container.copies[path] = target


def _update(container: Container, files: Files, namespaces: Namespaces) -> str:
    """With the lock held, brings the copies up to date. Returns the line for the user, if there is anything to say."""
    home = namespaces.user.home
    # Nothing of a sandbox's gets out unasked.
    if not home.strip("/") or container.first.request.kept or container.plan.is_sandbox:
        return ""
    shown = container.built.home if container.plan.identity.home == home else ""
    insides = [*dict.fromkeys(filter(None, (shown, os.path.normpath(home), _real(home))))]
    # No other container has this name, so nothing is overwritten.
    destination = f"{home}/{DIRECTORY}/{container.plan.allocation.job}-{container.id[:12]}"
    try:
        has_changed = any(_unsaved(files, insides)) or any(_gone(container))
    except OSError:
        # Only the child can look into a directory of the range's.
        has_changed = True

    def copy() -> forks.Answer:
        namespaces.enter_stage()
        return _copy(container, files, insides, destination)

    failure = ""
    try:
        if has_changed:
            gone, copied, failure = forks.call(copy, namespaces.users, namespaces.stage, seconds=None).result
            _note(container, files, gone, copied)
    except (SdockerError, OSError) as error:
        failure = f"can't copy them to {destination}: {error}"
    container.has_unsaved_output = bool(failure)
    if failure:
        hint = f"until the job ends, `sdocker cp {container.id[:12]}:{insides[0]} DIRECTORY` can get them"
        return f"error: the command wrote files below {home}, which was not mounted, and we {failure}\nhint: {hint}"
    if not container.copies:
        return ""
    return f"{home} was not mounted, so the files that the command wrote there are in {destination}"


def save(container: Container, files: Files, namespaces: Namespaces) -> str:
    """For a container's end. Returns the line to tell the user, unless they have had it."""
    with files.output_lock:
        line = _update(container, files, namespaces)
    return "" if line == container.output_line else line


def save_running(containers: Sequence[Container], namespaces: Namespaces) -> None:
    for container in containers:
        if files := container.files:
            with files.output_lock:
                line = _update(container, files, namespaces) if container.state == "running" else ""
                if line and line != container.output_line and container.tell(line):
                    container.output_line = line


def save_for_good(containers: Sequence[Container], namespaces: Namespaces) -> None:
    """For the keeper's end. It keeps the locks, or a later look would take the files' removal for the command's."""
    save_running(containers, namespaces)
    for files in {container.files for container in containers if container.files}:
        files.output_lock.acquire()
    for container in containers:
        if container.files and container.state == "ending":
            _update(container, container.files, namespaces)


def follow(container: Container, namespaces: Namespaces, is_ending: bool) -> None:
    """Copies again and again while the command runs, since the SIGKILL that ends it may end us too.

    A task gets SIGTERM first, and `is_ending` from then on. A batch script's child gets no such warning.
    """

    deadline = time.monotonic() + (steps.kill_wait() if is_ending else math.inf)

    def repeat() -> None:
        pause = PAUSE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(pause)
            if container.state != "running":
                return
            began = time.monotonic()
            save_running([container], namespaces)
            # A file that keeps growing must not take much of the job's time.
            pause = PAUSE_SECONDS if is_ending else max(PAUSE_SECONDS, 5 * (time.monotonic() - began))

    # Each of its ranks asks.
    if deadline > container.followed_until + 1 and not container.plan.is_sandbox:
        container.followed_until = deadline
        threading.Thread(target=repeat, daemon=True).start()
