"""The directory where direct mode keeps the files that Docker mounts, its locks and its sockets."""

import contextlib
import fcntl
import hashlib
import os
import stat
import time
from collections.abc import Callable

from .. import launcher
from ..common.errors import SdockerError
from ..common.files import size_of, write_file

UNUSED_SECONDS = 24 * 3600
CALL_SECONDS = 3600


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class StateDirectory:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.calls = f"{directory}/calls"
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(directory, 0o700)
            status = os.lstat(directory)
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise PermissionError(0, "it must be a directory of yours with mode 700")
            for name in ("cache", "calls", "locks"):
                os.makedirs(f"{directory}/{name}", 0o700, exist_ok=True)
            with open(launcher.PROGRAM, "rb") as file:
                self._shim = file.read()
        except OSError as error:
            hint = "SDOCKER_CACHE_DIR can name another on a local disk"
            raise SdockerError(f"can't use {error.filename or directory}: {error.strerror}", hint) from None

    def cached(self, name: str, make: Callable[[], bytes], mode: int = 0o644) -> str:
        """Returns the path of a file, which is made if it is missing."""
        path = f"{self.directory}/cache/{name}"
        # One writer: a second copy of the shim would replace the file that a starting container is checked against.
        with open(f"{self.directory}/locks/{name}", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # A crash can leave a renamed file empty.
            if size_of(path):
                os.utime(path)
            else:
                write_file(path, make(), mode)
        return path

    @staticmethod
    def name_for(recipe: str) -> str:
        return f"made-{_digest(os.fsencode(recipe))}"

    def file_with(self, text: str) -> str:
        data = os.fsencode(text)
        return self.cached(_digest(data), lambda: data)

    def shim(self) -> str:
        """Returns the path of a copy of the shim that Docker can see."""
        return self.cached(f"shim-{_digest(self._shim)}", lambda: self._shim, 0o711)

    def tidy(self) -> None:
        """Removes what killed tasks left, and cached files that have gone unused."""
        for name, seconds in (("cache", UNUSED_SECONDS), ("locks", UNUSED_SECONDS), ("calls", CALL_SECONDS)):
            for entry in os.scandir(f"{self.directory}/{name}"):
                with contextlib.suppress(OSError):
                    if entry.stat().st_mtime < time.time() - seconds:
                        os.unlink(entry.path)
