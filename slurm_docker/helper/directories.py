"""The directories that root makes for users on the node's disk, and its own below /run."""

import contextlib
import fcntl
import hashlib
import logging
import os
import stat
import subprocess

from ..common.errors import SdockerError
from ..wire import site
from ..wire.config import Config

PRIVATE = f"{site.RUN}/private"
NOTES = f"{PRIVATE}/notes"
DEFAULT_WORK = "/var/cache/sdocker/jobs"
# The policy may name a directory that has other things in it.
KEEPER_PREFIX = "sdocker-job-"
log = logging.getLogger(__name__)


def prepare() -> None:
    os.makedirs(site.KEEPERS, 0o755, exist_ok=True)
    os.makedirs(PRIVATE, 0o700, exist_ok=True)
    os.makedirs(NOTES, 0o700, exist_ok=True)


def lock(key: str) -> int:
    """Waits until no other fork has this key. Closing the descriptor ends that, for all of this process's keys."""
    fd = os.open(f"{PRIVATE}/locks", os.O_RDWR | os.O_CREAT, 0o600)
    # A byte of one file stands for each key, so no lock leaves anything behind.
    fcntl.lockf(fd, fcntl.LOCK_EX, 1, int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:7], "big"))
    return fd


def _is_beyond_users(path: str) -> bool:
    """Whether no user can change where this path leads. In a sticky directory, only root can replace what is root's."""
    while path != "/":
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            is_link = stat.S_ISLNK(status.st_mode)
            is_open = not is_link and status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
            if status.st_uid != 0 or is_open:
                return False
            if is_link and not _is_beyond_users(os.path.normpath(os.path.join(path, "..", os.readlink(path)))):
                return False
        path = os.path.dirname(path)
    return True


def is_roots_alone(directory: str) -> bool:
    return _is_beyond_users(os.path.abspath(directory)) and not os.stat(directory).st_mode & 0o022


def _users_can_reach(path: str) -> bool:
    """Whether all the directories above it that exist are open to everybody."""
    while path != "/":
        path = os.path.dirname(path)
        with contextlib.suppress(FileNotFoundError):
            if not os.stat(path).st_mode & stat.S_IXOTH:
                return False
    return True


def work(config: Config) -> str:
    """Earlier releases kept users out of the policy's directory, so it may lie where they can't get."""
    path = os.path.abspath(config.images.work_directory or DEFAULT_WORK)
    if config.images.work_directory and not _users_can_reach(os.path.realpath(path)):
        log.warning("users can't reach images.work_directory, %s, so %s is used", path, DEFAULT_WORK)
        return DEFAULT_WORK
    return path


def of_keeper(config: Config, socket_path: str) -> str:
    return f"{work(config)}/{KEEPER_PREFIX}{os.path.basename(socket_path)}"


def provide(path: str, uid: int, mode: int = 0o700) -> None:
    """Makes a user's directory in one of root's, where nobody else could put a link in its place."""
    parent = os.path.dirname(path)
    try:
        if _is_beyond_users(parent):
            os.makedirs(parent, 0o755, exist_ok=True)
        if not is_roots_alone(parent):
            raise PermissionError(0, f"only root may own or write {parent} and the directories above it")
        parents_mode = stat.S_IMODE(os.stat(parent).st_mode)
        if not parents_mode & stat.S_IXOTH:
            os.chmod(parent, parents_mode | stat.S_IXGRP | stat.S_IXOTH)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, mode)
        os.chown(path, uid, -1, follow_symlinks=False)
    except OSError as error:
        raise SdockerError(f"can't make {path}: {error.strerror}", "tell the admins") from None


def remove(path: str) -> None:
    """rm follows no link, even in a tree that changes under it, and takes any depth, which shutil doesn't."""
    if os.path.lexists(path) and is_roots_alone(os.path.dirname(path)):
        subprocess.run(["rm", "-rf", "--one-file-system", "--", path], capture_output=True, check=False)
