"""The one owner of containers' states: every change that states.py allows is made here.

Any step can be cut short, by Docker's silence or by our own death. So a record says only what has happened already,
it stays until Docker has confirmed the removal, and each way to an end can be taken again from where it stopped.
"""

import collections
import contextlib
import dataclasses
import datetime
import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ..common.errors import SdockerError
from ..images import copies
from ..runtime import containers, sandbox
from ..runtime.api import Engine, EngineMemory
from ..wire import schema
from ..wire.config import Config
from ..wire.container_record import Record, State
from ..wire.files import AuditLine
from .records import Records, in_docker, sandbox_name
from .states import CHANGES
from .supervisor import Supervisor

EXIT_KILLED = 137
log = logging.getLogger(__name__)


class Overtaken(SdockerError):
    """The epilog has ended the container meanwhile."""


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


def _audit(config: Config, record: Record) -> None:
    names = [field.name for field in dataclasses.fields(AuditLine) if field.name not in ("version", "time")]
    line = schema.encode(AuditLine(time=now(), **{name: getattr(record, name) for name in names}))
    try:
        os.makedirs(os.path.dirname(config.audit.file), 0o755, exist_ok=True)
        with open(os.open(config.audit.file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb", buffering=0) as file:
            file.write(line + b"\n")
    except OSError as error:
        log.error("can't write to %s (%s): %s", config.audit.file, error.strerror, line.decode())


def _may_have_copies(record: Record) -> bool:
    """The files of a named container of release 0.1 live on as an image."""
    has_copy = record.lower.startswith("sha256:") and record.lower != record.image_id
    return record.keep == "files" and (has_copy or not record.directory)


class Lifecycle:
    def __init__(self, records: Records, docker: EngineMemory, supervisor: Callable[[Record], Supervisor]) -> None:
        self.records, self.docker, self.supervisor = records, docker, supervisor
        self._attended: set[str] = set()
        self._locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._making_lock = threading.Lock()
        # The latest, for those who wait for a container that leaves no record.
        self._statuses: collections.deque[tuple[str, int]] = collections.deque(maxlen=256)

    def lock(self, name: str) -> "threading.Lock":
        """Held while a container is ended or entered. A directory of changes has one too."""
        with self._making_lock:
            return self._locks.setdefault(name, threading.Lock())

    def is_attended(self, name: str) -> bool:
        """Whether the thread that created the container is still there to release it."""
        return name in self._attended

    def last_status(self, name: str) -> int:
        return dict(self._statuses.copy()).get(name, EXIT_KILLED)

    def _change(self, name: str, state: State, /, **fields: Any) -> Record:
        with self.records.locked():
            before = self.records.get(name)
            if before is None or state not in CHANGES[before.state]:
                lost = sandbox.lost()
                raise Overtaken(lost.message, lost.hint)
            record = dataclasses.replace(before, state=state, **fields)
            if state == "forgotten":
                self.records.delete(name)
            elif state == "removed":
                self.records.move_to_removed(record)
            elif state in ("starting", "running"):
                # The next sdockerd would end a task that it has no record of, so without room none starts.
                self.records.write(record)
            else:
                self.records.write_or_remember(record)
        return record

    def create(self, record: Record) -> None:
        """The caller attends it, until it calls `release`."""
        assert record.state == "starting"
        self._attended.add(record.container)
        self.records.write(record)

    def note_shim(self, record: Record, pid: int, birth: str) -> Record:
        return self._change(record.container, record.state, shim_pid=pid, shim_birth=birth)

    def open_to_tasks(self, name: str) -> Record:
        return self._change(name, "running")

    def release(self, config: Config, name: str, failure: str = "") -> None:
        """The tasks that it was created for have ended. If others have joined, or this fails, the reaper takes over."""
        try:
            record = self.records.get(name)
            if record is None:
                # The epilog may have removed it just before Docker created it.
                containers.remove(Engine(config.docker, self.docker), sandbox_name(name))
            elif record.state == "running" and record.keep == "files":
                self.end_if_idle(config, name)
            else:
                self.end(config, name, grace=0 if failure else 5, failure=failure)
        finally:
            self._attended.discard(name)

    def end(self, config: Config, name: str, grace: float = 0, failure: str = "") -> None:
        """Kills it after `grace` seconds, and removes all but what is to be kept. `failure` is why it didn't start."""
        with self.lock(name), contextlib.suppress(Overtaken):
            if record := self.records.get(name):
                self._tidy(config, self._ended(config, record, grace, failure))

    def end_if_idle(self, config: Config, name: str) -> None:
        # A join holds the lock for as long as a suspended shim keeps it waiting.
        if (record := self.records.get(name)) and self.is_busy(record):
            return
        with self.lock(name), contextlib.suppress(Overtaken):
            if (record := self.records.get(name)) and not self.is_busy(record):
                self._tidy(config, self._ended(config, record, grace=1))

    def forget(self, config: Config, name: str) -> None:
        """Kills it, and leaves nothing."""
        with self.lock(name):
            # If another owner has got there first, go on from where that is.
            while record := self.records.get(name):
                with contextlib.suppress(Overtaken):
                    self._remove(config, self._ended(config, record, grace=0, discard=True), "forgotten")

    def forget_removed(self, job: int) -> None:
        with self.records.locked():
            self.records.delete_removed(job)

    def is_busy(self, record: Record) -> bool:
        supervisor = self.supervisor(record)
        return not supervisor.is_idle() and not supervisor.has_ended()

    def _ended(self, config: Config, record: Record, grace: float, failure: str = "", discard: bool = False) -> Record:
        if record.state == "starting":
            return self._stop(config, record, grace, "exited", failure and f"failed: {failure}", keep="nothing")
        if record.state != "running":
            return record
        # Docker has the files of a container of release 0.1, and may read them only if they have been sealed.
        is_kept = record.keep == "files" and not discard and bool(record.directory or self.supervisor(record).seal())
        return self._stop(config, record, grace, "kept" if is_kept else "exited")

    def _stop(
        self, config: Config, record: Record, grace: float, state: State, result: str = "", **fields: Any
    ) -> Record:
        supervisor, status = self.supervisor(record), None
        if record.keep == "files":
            grace = max(grace, 1) if supervisor.is_idle() else grace
            supervisor.stop_lingering()
        if not supervisor.has_ended(grace):
            supervisor.kill()
            result = result or "killed"
        if record.shim_pid and not result:
            status = containers.exit_status(Engine(config.docker, self.docker), in_docker(record))
        result = result or ("lost" if status is None else f"exit {status}")
        status = EXIT_KILLED if status is None else status
        self._statuses.append((record.container, status))
        supervisor.remove_exec_socket()
        return self._change(record.container, state, result=result, status=status, ended=now(), **fields)

    def _tidy(self, config: Config, record: Record) -> None:
        if record.state == "exited" and record.keep in ("nothing", "record"):
            self._remove(config, record, "removed" if record.keep == "record" else "forgotten")

    def _remove(self, config: Config, record: Record, state: State) -> None:
        if record.state == "removed":
            self._change(record.container, state)
            return
        engine = Engine(config.docker, self.docker)
        containers.remove(engine, in_docker(record))
        if _may_have_copies(record) and not self._job_keeps_other_files(record):
            copies.remove_states(engine, record.uid, record.job)
        if record.state == "unknown":
            containers.remove(engine, sandbox_name(record.container))
            self.supervisor(record).remove_exec_socket()
            record = dataclasses.replace(record, result="lost")
        # Of two owners that race, only one gets past this, so each container has one line in the audit log.
        if self._change(record.container, state).uid >= 0 or record.state == "unknown":
            _audit(config, record)

    def _job_keeps_other_files(self, record: Record) -> bool:
        others = (self.records.get(name) for name in self.records.names(record.job) if name != record.container)
        return any(other and _may_have_copies(other) for other in others)
