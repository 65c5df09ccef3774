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
from ..common.files import write_file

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
        self._shim_name = f"shim-{_digest(self._shim)}"

    def cached(self, name: str, make: Callable[[], bytes], mode: int = 0o644) -> str:
        path = f"{self.directory}/cache/{name}"
        try:
            os.utime(path)
            # A crash can leave a renamed file empty.
            if os.stat(path).st_size:
                return path
        except FileNotFoundError:
            pass
        write_file(path, make(), mode)
        return path

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.directory}/cache/{name}")

    @staticmethod
    def name_for(recipe: str) -> str:
        return f"made-{_digest(os.fsencode(recipe))}"

    def file_with(self, text: str) -> str:
        data = os.fsencode(text)
        return self.cached(_digest(data), lambda: data)

    def shim(self) -> str:
        """Returns the path of a copy of the shim that Docker can see."""
        path = f"{self.directory}/cache/{self._shim_name}"
        # One writer: a second copy would replace the file that a starting container is checked against.
        if not os.path.exists(path):
            self.once(path, lambda: self.cached(self._shim_name, lambda: self._shim, 0o711))
        return self.cached(self._shim_name, lambda: self._shim, 0o711)

    def once(
        self,
        key: str,
        work: Callable[[], object],
        waiting: Callable[[], None] | None = None,
        share_failure: bool = True,
    ) -> None:
        """Of all who ask at the same time, one does the work, and the others share its outcome."""
        path = f"{self.directory}/locks/{_digest(os.fsencode(key))}"
        while True:
            with open(path, "a+", errors="replace") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if waiting:
                        waiting()
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                if os.fstat(file.fileno()).st_nlink:
                    outcome = ""
                    try:
                        work()
                        outcome = "done"
                        return
                    except SdockerError as error:
                        # A subclass is this caller's own trouble, such as a timeout: the next one tries afresh.
                        if share_failure and type(error) is SdockerError:
                            outcome = f"{error.message}\0{error.hint}"
                        raise
                    finally:
                        os.unlink(path)
                        with contextlib.suppress(OSError):
                            os.write(file.fileno(), outcome.encode(errors="replace"))
                outcome = file.read()
                if outcome == "done":
                    return
                if outcome:
                    raise SdockerError(*outcome.split("\0", 1))

    def tidy(self) -> None:
        """Removes what killed tasks left, and cached files that have gone unused."""
        for name, seconds in (("cache", UNUSED_SECONDS), ("locks", UNUSED_SECONDS), ("calls", CALL_SECONDS)):
            for entry in os.scandir(f"{self.directory}/{name}"):
                with contextlib.suppress(OSError):
                    if entry.stat().st_mtime < time.time() - seconds:
                        os.unlink(entry.path)
