"""The site's policy as sdockerd sees it: read again whenever the file changes."""

import contextlib
import logging
import os
import threading
import time

from ..common.errors import SdockerError
from ..plan import references
from ..wire import config as configuration
from ..wire.config import Config

# A file that is being saved can be absent or empty for a moment, which reads as the defaults.
SETTLE_SECONDS = 2
log = logging.getLogger(__name__)


def _stamp() -> object:
    found = []
    for path in (os.path.dirname(configuration.PATH), configuration.PATH):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found.append((status.st_ino, status.st_ctime_ns, status.st_size))
    return found


class Policy:
    """While the file is broken, requests are refused, eviction waits, and reaping goes on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stamp, self._since = _stamp(), time.monotonic()
        self._config = self._last_settled = references.checked(configuration.read())
        self._error: SdockerError | None = None

    def _look(self) -> bool:
        """Returns whether the file is valid and has stood for a while."""
        if (stamp := _stamp()) != self._stamp:
            try:
                self._config, self._error = references.checked(configuration.read()), None
            except SdockerError as error:
                log.error("%s (%s)", error.message, error.hint)
                self._error = error
            self._stamp, self._since = stamp, time.monotonic()
        if self._error or time.monotonic() < self._since + SETTLE_SECONDS:
            return False
        self._last_settled = self._config
        return True

    def for_request(self) -> Config:
        with self._lock:
            self._look()
            if self._error:
                raise SdockerError(self._error.message, self._error.hint)
            return self._config

    def for_reaping(self) -> Config:
        with self._lock:
            self._look()
            return self._last_settled

    def for_evicting(self) -> Config | None:
        """None if there is any doubt, since no eviction can be undone."""
        with self._lock:
            return self._config if self._look() else None
