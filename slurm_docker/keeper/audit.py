"""Tells sdockerd of each container that has ended, where the site runs that."""

import collections
import contextlib
import threading

from ..common.errors import SdockerError
from ..wire import addresses, sdockerd
from ..wire.site import AppendAudit
from .container import KILLED, Container


class Audit:
    def __init__(self) -> None:
        self._unsent: collections.deque[AppendAudit] = collections.deque(maxlen=10000)
        self._lock = threading.Lock()

    def note(self, container: Container) -> None:
        if sdockerd.is_installed() and container.plan.allocation.job != addresses.NO_JOB:
            plan = container.plan
            usual = "killed" if container.status == KILLED else f"exit {container.status}"
            result = f"failed: {container.failure.message}" if container.failure else usual
            gpus = tuple(gpu.uuid for gpu in plan.gpus)
            step = plan.allocation.step
            name = container.name
            self._unsent.append(
                AppendAudit(step, name, plan.image.name, plan.image.id, gpus, container.started, result)
            )

    def send(self) -> None:
        """What sdockerd doesn't take now is sent the next time."""
        with self._lock, contextlib.suppress(SdockerError):
            while self._unsent:
                sdockerd.audit(self._unsent[0])
                self._unsent.popleft()
