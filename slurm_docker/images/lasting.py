"""The directory of a volume or of a kept container: its record, the jobs that use it, and its removal.

None of this takes a lock. A directory is made apart and renamed into place. Its removal starts with `rmdir pins`,
which fails if a job has a pin there, and after which no job can make one.
"""

import contextlib
import errno
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from ..common.errors import Conflict, SdockerError
from ..common.itself import SELF
from ..wire import files, schema
from . import pins, staging
from .index import Store, listed

T = TypeVar("T")
TRASH = ".removed-"


class InUse(Conflict):
    """A container uses what was to be removed. Docker's API answers that with a conflict."""


class Pin(NamedTuple):
    job: str
    container: str
    text: str
    path: str

    def __str__(self) -> str:
        return f"job {self.job} on {self.text.partition(' ')[0]}"


@contextlib.contextmanager
def writing(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise staging.cannot_write(store_of(directory), error) from None


def store_of(directory: str) -> Store:
    return Store(os.path.dirname(os.path.dirname(directory)))


def directories(top: str) -> list[str]:
    if not os.access(top, os.X_OK):
        return []
    return [f"{top}/{name}" for name in sorted(listed(top)) if not name.startswith(".")]


def exists(directory: str) -> bool:
    """Reads the listing, since NFS may remember that a name was missing."""
    top, name = os.path.split(directory)
    return os.access(top, os.X_OK) and name in listed(top)


def read(kind: type[T], directory: str, hint: str) -> T:
    """Returns the directory's record. The hint is for one that is damaged."""
    try:
        with open(f"{directory}/record", "rb") as file:
            return files.read(kind, file.read())
    except (OSError, files.Unreadable) as error:
        cause = error.strerror if isinstance(error, OSError) else error.message
        raise files.Unreadable(f"can't read {directory}/record: {cause}", hint) from None


def write(directory: str, record: object) -> None:
    """Replaces the record whole, or not at all."""
    partial = f"{directory}/.{os.urandom(6).hex()}"
    try:
        with open(partial, "xb") as file:
            file.write(schema.encode(record))
        staging.publish(partial, f"{directory}/record")
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def create(directory: str, record: object, inner: Sequence[str]) -> bool:
    """Makes it with these directories inside, unless it exists. Returns whether it is new."""
    top = os.path.dirname(directory)
    partial = f"{top}/.new-{os.urandom(6).hex()}"
    with writing(directory):
        pins.make_directory(store_of(directory), os.path.basename(top))
        try:
            # A store may be open to other users.
            os.mkdir(partial, 0o700)
            for name in ("pins", *inner):
                os.makedirs(f"{partial}/{name}")
            write(partial, record)
            os.rename(partial, directory)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
    return True


def pin(directory: str, container: str, text: str) -> str:
    """Notes that one of this job's containers uses it. Returns the pin's path."""
    path = f"{directory}/pins/{pins.own_job()}.{container}"
    with writing(directory), contextlib.suppress(FileExistsError):
        try:
            os.symlink(text, path)
        except FileNotFoundError:
            name = os.path.basename(directory)
            raise SdockerError(f"{name} is being removed", "try again; if that was cut off, remove it again") from None
    # Those of killed jobs would otherwise pile up.
    if os.urandom(1) == b"\0":
        pins.remove_ended(Store(directory))
    return path


def unpin(path: str) -> None:
    """Removes a pin if it can. One that stays is removed when its job has ended."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def all_pins(directory: str) -> list[Pin]:
    """Returns those of ended jobs too, and so doesn't ask Slurm."""
    found = []
    for name in listed(f"{directory}/pins"):
        path = f"{directory}/pins/{name}"
        with contextlib.suppress(FileNotFoundError):
            found.append(Pin(name.partition(".")[0], name.rpartition(".")[2], os.readlink(path), path))
    return found


def users(directory: str) -> list[Pin]:
    """Returns the pins of the jobs that Slurm doesn't know to have ended."""
    pins.remove_ended(Store(directory))
    return all_pins(directory)


def set_aside(directory: str) -> bool:
    """Takes its name away, unless it is in use. Returns whether it did. `empty_trash` does the rest."""
    if users(directory):
        return False
    trash = f"{os.path.dirname(directory)}/{TRASH}{os.urandom(6).hex()}"
    with writing(directory):
        try:
            os.rmdir(f"{directory}/pins")
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            if error.errno != errno.ENOENT:
                raise
        with contextlib.suppress(FileNotFoundError):
            os.rename(directory, trash)
        if "pins" in listed(trash):
            # Another removal was quicker, and this is a new one of the same name.
            os.rename(trash, directory)
            return False
    return True


def empty_trash(top: str) -> None:
    """Removes what has been set aside, also by a removal that was cut off."""
    for path in (f"{top}/{name}" for name in listed(top) if name.startswith(TRASH)):
        if "pins" in listed(path):
            continue
        remove = ["rm", "-rf", "--one-file-system", "--", path]
        # A container can close a directory to its owner, or give it to an id of the range.
        for argv in (remove, ["chmod", "-R", "u+rwX", "--", path], remove, [*SELF, "unshare", *remove]):
            if os.path.lexists(path):
                subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if os.path.lexists(path):
            raise SdockerError(
                f"some files can't be removed on {os.uname().nodename}, and are left in {path}",
                "if your range of ids owns them, run `sdocker volume prune` on a node where you have that range",
            )
