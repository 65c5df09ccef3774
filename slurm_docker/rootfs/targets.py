"""Finds or creates the targets of a container's mounts, and notes what that leaves among its files."""

import contextlib
import errno
import hashlib
import os
import stat

from ..common import syscalls
from ..common.units import is_within
from ..wire.driver import Attachment
from ..wire.operations import Trace
from ..wire.values import Mount


def is_reserved(path: str) -> bool:
    return path == "/" or (is_within(path, "/dev", "/proc") and not is_within(path, "/dev/shm"))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def restricted(tree: int, mount: Mount, is_device: bool = False) -> int:
    """Flags are only ever added. A mount of the node's that comes later shows only if the mount is to follow."""
    flags = syscalls.NO_SUID
    for flag, is_wanted in (
        (syscalls.NO_DEV, not is_device),
        (syscalls.READ_ONLY, mount.read_only),
        (syscalls.NO_EXEC, mount.no_exec),
    ):
        if is_wanted:
            flags |= flag
    syscalls.set_flags(tree, add=flags, propagation=syscalls.SLAVE if mount.follows_host else syscalls.PRIVATE)
    return tree


def tree_of(attachment: Attachment) -> int:
    """Makes a bind or a tmpfs, which is not attached anywhere yet."""
    mount = attachment.mount
    if mount.kind == "bind":
        source = os.open(mount.source, os.O_PATH)
        tree = syscalls.clone_tree(source)
        os.close(source)
    else:
        size = {"size": str(mount.size)} if mount.size else {}
        tree = syscalls.new_file_system("tmpfs", {"mode": f"{mount.mode:o}", **size})
    return restricted(tree, mount, attachment.is_device)


def attach(tree: int, path: str) -> None:
    target = os.open(path, os.O_PATH)
    try:
        syscalls.attach(tree, target)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOTDIR):
            raise OSError(error.errno, "one of source and target is a file, and the other a directory") from None
        raise
    finally:
        os.close(target)


class Targets:
    """This process's root is the container's, so no link can lead out of it."""

    def __init__(self, trees: dict[str, int]) -> None:
        """`trees` has the planned mounts, by their targets."""
        self.traces: dict[str, Trace] = {}
        self._trees = trees
        self._own_device = os.stat("/").st_dev
        # The container's own directories that show at a second path, by that path.
        self._shown: dict[str, str] = {}

    def attach(self, name: str, path: str) -> None:
        """Attaches the mount that was planned for the target `name`."""
        attach(tree := self._trees.pop(name), path)
        os.close(tree)

    def bind(self, source: str, path: str) -> None:
        attach(syscalls.clone_tree(os.open(source, os.O_PATH)), path)
        self._shown[path] = source

    def note(self, path: str, trace: Trace) -> None:
        """Notes something that we have made, unless it lies in a mount."""
        if os.stat(os.path.dirname(path)).st_dev == self._own_device:
            alias = max((each for each in self._shown if is_within(path, each)), key=len, default="")
            self.traces[(self._shown.get(alias, "") + path[len(alias) :]).lstrip("/")] = trace

    def open_up(self, directory: str) -> None:
        """Fedora's images and their like close even root's own home to writing."""
        status = os.stat(directory)
        if status.st_dev == self._own_device and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            with contextlib.suppress(PermissionError):
                os.chmod(directory, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)

    def create(self, path: str, as_file: bool = False) -> str:
        """Creates the path if it is missing, and returns its real one."""
        if is_reserved(real := os.path.realpath(path)):
            raise OSError(errno.EPERM, f"it leads to {real}")
        missing = [real]
        while not os.path.lexists(missing[-1]):
            missing.append(os.path.dirname(missing[-1]))
        for each in reversed(missing[:-1]):
            with contextlib.suppress(FileExistsError):
                if as_file and each == real:
                    os.mknod(each, stat.S_IFREG | 0o644)
                    self.note(each, Trace(digest(b"")))
                else:
                    os.mkdir(each)
                    self.note(each, Trace())
        return real

    def beside(self, path: str) -> str:
        """Makes the path's directory. Returns the path with that directory's real name."""
        directory = os.path.dirname(path)
        return os.path.join("/" if directory == "/" else self.create(directory), os.path.basename(path))
