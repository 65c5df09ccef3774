"""A job's containers on this node, as the job's user sees and commands them."""

import math
import os
import signal
import time
from collections.abc import Callable, Sequence

from ..common.errors import NotFound, SdockerError
from ..common.units import parse_signal
from ..slurm.jobs import has_other_tasks
from ..wire.config import Config
from ..wire.container_record import Record
from .pool import Pool
from .states import ENDED


class Job:
    def __init__(self, config: Config, pool: Pool, number: int, uid: int, waiting: Callable[[], None]) -> None:
        """`waiting` is called now and then during a wait, and raises if the user has gone."""
        self.config, self.pool, self.number, self.uid, self.waiting = config, pool, number, uid, waiting
        self.lifecycle, self.records = pool.lifecycle, pool.lifecycle.records

    def _settled(self, name: str) -> Record | None:
        """`run` returns a moment before its container has ended, and the next command must not see that moment."""
        while self.pool.is_ending(name):
            self.waiting()
            time.sleep(0.01)
        record = self.records.get(name)
        if record is None or record.uid != self.uid:
            return None
        is_unattended = not self.lifecycle.is_attended(name)
        if record.state == "running" and (is_unattended or self.lifecycle.supervisor(record).has_ended()):
            self.lifecycle.end_if_idle(self.config, name)
            return self.records.get(name)
        return record

    def containers(self, is_wanted: Callable[[Record], bool] = lambda _: True) -> list[Record]:
        """The newest first. Settling one can need Docker, so the unwanted ones are left alone."""
        # In this order, as a record can move from the first list to the second meanwhile.
        names = {*self.records.names(self.number), *self.records.removed_names(self.number)}
        # One that is still starting may not have its name yet, and is not listed in any case.
        wanted = [record.container for record in map(self.records.get, names) if record and is_wanted(record)]
        known = [record for record in map(self._settled, wanted) if record and record.state in ("running", *ENDED)]
        return sorted(known, key=lambda record: -record.created_ns)

    def _match(self, text: str, known: Sequence[Record]) -> Record:
        if named := [record for record in known if record.name == text.removeprefix("/")]:
            return min(named, key=lambda record: record.state in ENDED)
        by_id = [record for record in known if text and record.id.startswith(text)]
        if len(by_id) > 1:
            raise SdockerError(f"several containers' IDs start with {text}", "give more of the ID")
        if not by_id:
            raise NotFound(
                f"No such container: {text[:200]}",
                f"containers belong to their job and node; `sdocker ps -a` lists job {self.number}'s on "
                f"{os.uname().nodename}",
            )
        return by_id[0]

    def find(self, text: str) -> Record:
        known = self.containers(lambda record: record.name == text.removeprefix("/") or record.id.startswith(text))
        return self._match(text, known)

    def find_all(self, texts: Sequence[str]) -> list[Record]:
        """Each container once, however often it is named."""
        known = self.containers()
        return [*{record.id: record for record in (self._match(text, known) for text in texts)}.values()]

    def running(self, text: str) -> Record:
        record = self.find(text)
        if record.state in ENDED:
            raise NotFound(f"container {text} is not running", f"it ended with status {record.status}")
        return record

    def _ends_within(self, record: Record, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.lifecycle.supervisor(record).has_ended(max(0, min(1, deadline - time.monotonic()))):
            self.waiting()
            if time.monotonic() >= deadline:
                return False
        self._settled(record.container)
        return True

    def wait(self, record: Record) -> int:
        """Returns its status."""
        if record.state in ENDED:
            return record.status
        self._ends_within(record, math.inf)
        return self.lifecycle.last_status(record.container)

    def signal(self, record: Record, number: int) -> None:
        if number in (signal.SIGSTOP, signal.SIGCHLD) or not 0 < number < signal.NSIG:
            raise SdockerError(f"signal {number} can't be sent to a container", "to pause it, send TSTP")
        self.lifecycle.supervisor(record).signal(number)
        if number == signal.SIGKILL:
            self.wait(record)

    def stop(self, record: Record, number: int | None, seconds: int | None) -> None:
        details = record.details()
        seconds = details.metadata.stop_seconds if seconds is None else seconds
        usual = details.plan.image.stop_signal or "TERM"
        self.signal(record, number or details.metadata.stop_signal or parse_signal(usual, "the image's STOPSIGNAL"))
        if not self._ends_within(record, seconds if seconds >= 0 else math.inf):
            self.signal(record, signal.SIGKILL)

    def remove(self, record: Record, force: bool) -> None:
        """With the containers of its other ranks, which have its name too."""
        same = self.containers(lambda each: each.name == record.name)
        if not force and any(each.state == "running" for each in same):
            raise SdockerError(f"container {record.name} is running", "stop it first, or add --force")
        for each in same:
            self.signal(each, signal.SIGKILL)
            self.lifecycle.forget(self.config, each.container)

    def await_other_tasks(self, record: Record, pid: int) -> None:
        """Those of its step on this node, of which some may not have reached it yet. `pid` is of the first task."""
        while has_other_tasks(record.step_cgroup, pid):
            self.waiting()
            time.sleep(0.1)

    def await_idle(self, record: Record) -> None:
        """Until no task of its launch runs, in it or in another container with its files."""
        launch = self.containers(lambda each: bool(record.launch) and each.launch == record.launch)
        while any(map(self.lifecycle.is_busy, [record, *launch])):
            self.waiting()
            time.sleep(0.1)
