"""Keeps one user's flood from being everybody's: caps on open connections and on their rate."""

import collections
import threading
import time

from ..common.errors import SdockerError
from ..wire.config import Limits


class Admission:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: collections.Counter[int] = collections.Counter()
        self._credit: dict[int, tuple[float, float]] = {}

    def enter(self, uid: int, limits: Limits, now: float | None = None) -> None:
        """A node's ranks all start at once, and each asks twice if the helper that reads command lines declines."""
        now = time.monotonic() if now is None else now
        burst = 2 * limits.connections_per_user
        with self._lock:
            credit, then = self._credit.get(uid, (burst, now))
            credit = min(burst, credit + (now - then) * limits.requests_per_second)
            if self._open[uid] >= limits.connections_per_user:
                raise SdockerError(
                    f"you have {self._open[uid]} tasks and requests on this node, the site's limit",
                    "wait for some to end",
                )
            if credit < 1:
                raise SdockerError(f"you made more than {limits.requests_per_second} requests a second", "slow down")
            self._credit[uid] = credit - 1, now
            self._open[uid] += 1

    def leave(self, uid: int) -> None:
        with self._lock:
            self._open[uid] -= 1
