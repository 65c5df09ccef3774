"""The site's policy, read again whenever its file changes."""

import contextlib
import logging
import os

from ..common.errors import SdockerError
from ..plan import references
from ..wire import config
from ..wire.config import Config

log = logging.getLogger(__name__)


def _stamp() -> object:
    found = []
    for path in (os.path.dirname(config.PATH), config.PATH):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found.append((status.st_ino, status.st_ctime_ns, status.st_size))
    return found


class Policy:
    """While the file is broken, requests are refused with the reason, and the audit log goes on."""

    def __init__(self) -> None:
        self.last_valid = Config()
        self._error: SdockerError | None = None
        self._stamp: object = None

    def refresh(self) -> None:
        stamp = _stamp()
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            self.last_valid = references.checked(config.read(config.PATH))
            self._error = None
        except SdockerError as error:
            log.error("%s (%s)", error.message, error.hint)
            self._error = error

    def current(self) -> Config:
        if self._error:
            raise self._error
        return self.last_valid
