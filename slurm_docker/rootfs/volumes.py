"""Fills an empty volume with what the image has at its target, once for all the tasks that start on any nodes.

The copy is made beside the volume's files, where no container can put a link in its way, and is then moved in.
"""

import contextlib
import os
import shutil
import stat

from ..common import forks
from ..images import claims
from ..images.index import Store
from ..images.volumes import DATA

# A whole copy, some of whose entries have not been moved in yet.
FILLED = "filled"
PARTIAL = "partial-"


def _is_empty(directory: str) -> bool:
    with os.scandir(directory) as entries:
        return next(entries, None) is None


def needs_filling(directory: str) -> bool:
    """The order matters, as FILLED comes before the first entry does."""
    with contextlib.suppress(PermissionError):
        if _is_empty(f"{directory}/{DATA}"):
            return True
    return FILLED in os.listdir(directory)


def _copy_status(source: str, target: str) -> None:
    status = os.lstat(source)
    # An NFS server lets nobody give a file to an id of their range. It then stays the user's.
    with contextlib.suppress(OSError):
        os.lchown(target, status.st_uid, status.st_gid)
    shutil.copystat(source, target, follow_symlinks=False)


def _copy_entries(source: str, target: str, linked: dict[tuple[int, int], str]) -> None:
    """Leaves out devices and sockets. `linked` has the copy of each file that has several names."""
    for name in os.listdir(source):
        path = f"{source}/{name}"
        copy = f"{target}/{name}"
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(copy)
            _copy_entries(path, copy, linked)
        elif status.st_nlink > 1 and (status.st_dev, status.st_ino) in linked:
            os.link(linked[status.st_dev, status.st_ino], copy, follow_symlinks=False)
        elif stat.S_ISFIFO(status.st_mode):
            os.mkfifo(copy)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            shutil.copyfile(path, copy, follow_symlinks=False)
            if status.st_nlink > 1:
                linked[status.st_dev, status.st_ino] = copy
        else:
            continue
        _copy_status(path, copy)


def _move_in(name: str) -> None:
    source = f"{FILLED}/{name}"
    if os.path.islink(source) or not os.path.isdir(source):
        os.rename(source, f"{DATA}/{name}")
        return
    # A directory can get another parent only while it is writable.
    directory = os.open(source, os.O_RDONLY)
    mode = stat.S_IMODE(os.fstat(directory).st_mode)
    os.fchmod(directory, mode | stat.S_IWUSR)
    os.rename(source, f"{DATA}/{name}")
    os.fchmod(directory, mode)
    os.close(directory)


def _fill(source: str) -> None:
    for name in os.listdir("."):
        if name.startswith(PARTIAL):
            shutil.rmtree(name, ignore_errors=True)
    if FILLED not in os.listdir("."):
        if not _is_empty(DATA):
            return
        os.mkdir(partial := PARTIAL + os.urandom(6).hex())
        try:
            _copy_entries(source, partial, {})
            os.rename(partial, FILLED)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    for name in {*os.listdir(FILLED)} - {*os.listdir(DATA)}:
        _move_in(name)
    _copy_status(source, DATA)
    shutil.rmtree(FILLED)


def fill(root: int, directory: str, target: str) -> forks.Answer:
    """For a child on the stage. The image's links can lead only to what is below `root`."""
    with forks.doing(f"fill the volume {os.path.basename(directory)}", f"check the space and quota of {directory}"):
        volume = os.open(directory, os.O_PATH)
        forks.forbid_imports()
        os.fchdir(root)
        os.chroot(".")
        os.fchdir(volume)
        source = os.path.realpath(target)
        if os.path.isdir(source):
            claims.once(Store("."), "files", lambda _: _fill(source), lambda _: None)
    return forks.Answer()
