"""Small operations on files that other processes, also on other nodes, may be reading or changing."""

import contextlib
import os
import stat

from .errors import SdockerError


def refresh(directory: str) -> None:
    """Makes an NFS client forget what it has cached of the names in a directory that has changed."""
    with contextlib.suppress(OSError):
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))


def discard(path: str) -> None:
    """Removes a file if it can."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def size_of(path: str) -> int:
    """Returns a file's size, which is 0 if the file is gone."""
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_size
    return 0


def size_below(directory: str) -> int:
    return sum(size_of(f"{parent}/{name}") for parent, _, names in os.walk(directory) for name in names)


def write_file(path: str, data: bytes, mode: int) -> None:
    """Writes a file whole or not at all."""
    partial = f"{os.path.dirname(path)}/.{os.urandom(8).hex()}"
    try:
        with open(partial, "xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
        os.rename(partial, path)
    except OSError as error:
        discard(partial)
        raise SdockerError(f"can't write {path}: {error.strerror}", "check that file system's space and mode") from None


def private_directory(path: str) -> str:
    """Makes a directory in a place that all users can write to."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise SdockerError(f"{path} is not a directory that is yours alone", "remove it, or ask the admins to")
    return path
