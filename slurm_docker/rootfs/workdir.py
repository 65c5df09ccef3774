"""The directory on the node's disk that has containers' changes, and what is made of images for them.

containers/JOB-ID     The changes of a container, or of all that share a name.
images/ID/            For an image in Docker: its owner layers, or its files as a squashfs file.
unpacked/JOB-KEY      A squashfs file that could not be mounted.
"""

import contextlib
import os
import stat
import subprocess
from collections.abc import Callable

from ..common.errors import SdockerError
from ..runtime.api import Engine
from ..wire.config import Config


def of(config: Config, engine: Engine) -> str:
    """It must be closed to users, who own most of what is in it."""
    path = config.images.work_directory or f"{engine.info()['DockerRootDir']}/sdocker"
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != 0 or status.st_mode & 0o077:
            raise PermissionError(0, "it must be a directory of root's with mode 700")
    except OSError as error:
        raise SdockerError(f"can't use {path}: {error.strerror}", "tell the admins") from None
    return path


def is_roots_alone(directory: str) -> bool:
    status = os.stat(directory)
    return status.st_uid == 0 and not status.st_mode & 0o022


def entries(directory: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return [f"{directory}/{name}" for name in os.listdir(directory)]
    return []


def remove(path: str) -> None:
    """Not by shutil, which fails on a tree that a user has made deep enough."""
    subprocess.run(["rm", "-rf", "--one-file-system", "--", path], capture_output=True, check=False)


def make_once(path: str, make: Callable[[str], object]) -> None:
    """Whole or not at all. The caller makes sure that it is alone."""
    partial = f"{path}.partial"
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    if not os.path.exists(path):
        remove(partial)
        try:
            make(partial)
            # Unlike a container's changes, this is used again after a crash of the node.
            subprocess.run(["sync", "--file-system", partial], check=False)
            os.rename(partial, path)
        except BaseException:
            remove(partial)
            raise
