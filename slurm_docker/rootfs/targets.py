"""Finds or creates the targets of a container's mounts, as the user."""

import abc
import contextlib
import errno
import os
import socket
import stat

from ..common.units import is_within
from ..privileged import children
from ..wire import protocol, schema
from ..wire.helpers import Attach


def is_reserved(path: str) -> bool:
    return path == "/" or (is_within(path, "/dev", "/proc") and not is_within(path, "/dev/shm"))


class Targets(abc.ABC):
    """This process's root is the container's, so no link can lead out of it."""

    def __init__(self) -> None:
        self._own_device = os.stat("/").st_dev

    @abc.abstractmethod
    def attach(self, name: str, path: str) -> None:
        """The mount that was planned for the target `name`."""

    @abc.abstractmethod
    def bind(self, source: str, path: str) -> None: ...

    def open_up(self, directory: str) -> None:
        """Fedora's images and their like close even root's own directories to writing."""
        if not os.access(directory, os.W_OK | os.X_OK) and (status := os.stat(directory)).st_dev == self._own_device:
            with contextlib.suppress(PermissionError):
                os.chmod(directory, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)

    def create(self, path: str, as_file: bool = False) -> str:
        """If it is missing. Returns its real path."""
        if is_reserved(real := os.path.realpath(path)):
            raise OSError(errno.EPERM, f"it leads to {real}")
        missing = [real]
        while not os.path.lexists(missing[-1]):
            missing.append(os.path.dirname(missing[-1]))
        for each in reversed(missing[:-1]):
            self.open_up(os.path.dirname(each))
            with contextlib.suppress(FileExistsError):
                os.mknod(each, stat.S_IFREG | 0o644) if as_file and each == real else os.mkdir(each)
        return real

    def beside(self, path: str) -> str:
        """Makes the path's directory ready for a new entry. Returns the path with that directory's real name."""
        directory = os.path.dirname(path)
        directory = "/" if directory == "/" else self.create(directory)
        self.open_up(directory)
        return os.path.join(directory, os.path.basename(path))


class AskingTargets(Targets):
    """Root attaches the mounts."""

    def __init__(self, channel: socket.socket) -> None:
        super().__init__()
        self._channel = channel

    def _ask(self, request: Attach, *paths: str) -> None:
        handles = [os.open(path, os.O_PATH) for path in paths]
        protocol.send(self._channel, request, handles)
        protocol.close_all(handles)
        number = schema.load(int, schema.load(protocol.Done, children.receive(self._channel).body).result)
        if number in (errno.EINVAL, errno.ENOTDIR):
            raise OSError(number, "one of source and target is a file, and the other a directory")
        if number:
            raise OSError(number, os.strerror(number))

    def attach(self, name: str, path: str) -> None:
        self._ask(Attach(name), path)

    def bind(self, source: str, path: str) -> None:
        self._ask(Attach(), source, path)
