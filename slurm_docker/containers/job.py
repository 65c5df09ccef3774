"""A job's containers on this node, as the job's user sees and commands them."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

from ..common.errors import NotFound, SdockerError
from ..common.units import parse_signal
from ..plan.model import Order, Summary
from ..wire.config import Config
from . import reaper, records
from .pool import Pool
from .records import Record


class Job:
    def __init__(self, config: Config, pool: Pool, number: int, uid: int, waiting: Callable[[], None]) -> None:
        """`waiting` is called now and then during a wait, and raises if the user has gone."""
        self.config, self.pool, self.number, self.uid, self.waiting = config, pool, number, uid, waiting

    def _settled(self, name: str) -> Record | None:
        """`run` returns a moment before its container has ended, and the next command must not see that moment."""
        while (phase := self.pool.phase(name)) == "ending":
            self.waiting()
            time.sleep(0.01)
        record = records.load(name)
        if record is None or record.uid != self.uid or phase == "starting":
            return None
        if shim := record.shim():
            shim.close()
        if not record.ended and (not shim or (phase == "absent" and record.is_reusable and record.is_idle())):
            reaper.finish(self.config, record, grace=0, only_if_idle=True)
            return records.load(name)
        return record

    def containers(self) -> list[Record]:
        """The newest first."""
        present = [*filter(None, map(self._settled, records.names(self.number)))]
        known = {record.container: record for record in (*present, *records.ended(self.number))}
        return sorted((r for r in known.values() if r.uid == self.uid), key=lambda record: -record.created_ns)

    def find(self, text: str) -> Record:
        known = self.containers()
        by_id = [record for record in known if text and record.id.startswith(text)]
        matches = [record for record in known if record.name == text.removeprefix("/")] or by_id
        if matches is by_id and len(by_id) > 1:
            raise SdockerError(f"several containers' IDs start with {text}", "give more of the ID")
        if not matches:
            raise NotFound(
                f"No such container: {text[:200]}",
                f"containers belong to their job and node; `sdocker ps -a` lists job {self.number}'s on "
                f"{os.uname().nodename}",
            )
        return min(matches, key=lambda record: bool(record.ended))

    def running(self, text: str) -> Record:
        record = self.find(text)
        if record.ended:
            raise NotFound(f"container {text} is not running", f"it ended with status {record.status}")
        return record

    def wait(self, record: Record, seconds: float = float("inf")) -> int | None:
        """Its status, or None if it still runs."""
        deadline = time.monotonic() + seconds
        if record.ended:
            return record.status
        if shim := record.shim():
            with contextlib.closing(shim):
                while not shim.wait(max(0, min(1, deadline - time.monotonic()))):
                    self.waiting()
                    if time.monotonic() >= deadline:
                        return None
        self._settled(record.container)
        return dict(reaper.STATUSES.copy()).get(record.container, reaper.EXIT_KILLED)

    def signal(self, record: Record, number: int) -> None:
        """The shim passes it on to the command."""
        if number in (signal.SIGSTOP, signal.SIGCHLD) or not 0 < number < signal.NSIG:
            raise SdockerError(f"signal {number} can't be sent to a container", "to pause it, send TSTP")
        if shim := record.shim():
            with contextlib.closing(shim):
                shim.kill(number)
        if number == signal.SIGKILL:
            self.wait(record)

    def stop(self, record: Record, order: Order) -> None:
        details = record.details()
        seconds = details.metadata.stop_seconds if order.seconds is None else order.seconds
        usual = details.plan.image.stop_signal or "TERM"
        self.signal(
            record, order.signal or details.metadata.stop_signal or parse_signal(usual, "the image's STOPSIGNAL")
        )
        if self.wait(record, seconds if seconds >= 0 else float("inf")) is None:
            self.signal(record, signal.SIGKILL)

    def remove(self, record: Record, force: bool) -> None:
        """With the containers of its other ranks, which have its name too."""
        same = [each for each in self.containers() if each.name == record.name]
        if not force and not all(each.ended for each in same):
            raise SdockerError(f"container {record.name} is running", "stop it first, or add --force")
        for each in same:
            self.signal(each, signal.SIGKILL)
            reaper.finish(self.config, each, grace=0, forget=True)


def summary(record: Record) -> Summary:
    details = record.details()
    return Summary(
        id=record.id,
        name=record.name,
        running=not record.ended,
        status=record.status,
        pid=0 if record.ended else record.shim_pid,
        started=record.started,
        ended=record.ended,
        metadata=details.metadata,
        plan=details.plan,
    )
