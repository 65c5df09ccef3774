"""Ends containers, and finds those that nobody is left to end."""

import collections
import contextlib
import datetime
import glob
import json
import logging
import os
import random
import re
import threading
import time
import weakref
from collections.abc import Callable

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..images import copies
from ..privileged.process import seal
from ..runtime import containers, sandbox
from ..runtime.api import Engine
from ..slurm import cgroups, controller
from ..wire.config import Config
from . import records
from .planning import JOBS
from .records import Record

OURS = re.compile(rf"({records.PREFIX}-\d+-(?:.+-)?[0-9a-f]{{12}})(?:{re.escape(sandbox.PROBE)})?")
EXIT_KILLED = 137
# The latest, for those who wait for a container that leaves no record.
STATUSES: collections.deque[tuple[str, int]] = collections.deque(maxlen=256)
_finishing: "weakref.WeakValueDictionary[str, threading.Lock]" = weakref.WeakValueDictionary()
# For a job with no process here: since when, and when to ask the controller next.
_idle_jobs: dict[int, tuple[float, float]] = {}
log = logging.getLogger(__name__)


class StillRunning(SdockerError):
    """SIGKILL did not end the container's processes."""


def impatient(config: Config) -> Config:
    """For cleaning up, which can be tried again."""
    return replace(config, docker=replace(config.docker, timeout_seconds=min(config.docker.timeout_seconds, 10)))


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


def _audit(config: Config, record: Record) -> None:
    fields = ("user", "uid", "job", "step", "container", "image", "image_id", "gpus", "started", "result")
    line = json.dumps({"version": 1, "time": now(), **{name: getattr(record, name) for name in fields}})
    try:
        os.makedirs(os.path.dirname(config.audit.file), 0o755, exist_ok=True)
        with open(os.open(config.audit.file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb", buffering=0) as file:
            file.write(f"{line}\n".encode())
    except OSError as error:
        log.error("can't write to %s (%s): %s", config.audit.file, error.strerror, line)


def stop(record: Record, grace: float) -> bool:
    """Ends the container's first process, with no need of Docker. Returns whether it had to be killed."""
    shim = record.shim()
    if shim is None:
        return False
    with contextlib.closing(shim):
        if shim.wait(grace):
            return False
        shim.kill()
        if not shim.wait(10):
            raise StillRunning(f"its process {shim.pid} outlived SIGKILL by 10 s")
    return True


def _with_outcome(engine: Engine, record: Record, grace: float, failure: str, keep: bool) -> Record:
    if record.is_reusable and (shim := record.shim()):
        with contextlib.closing(shim), contextlib.suppress(SdockerError, OSError), sandbox.knock(record.door) as door:
            record, grace = replace(record, is_sealed=keep and seal(shim)), max(grace, record.is_idle())
            try:
                # Now, since a second try, after Docker has failed to answer, finds no process to seal by.
                records.save(record)
            finally:
                sandbox.linger(door, False)
    killed = stop(record, grace)
    if failure or killed or record.result:
        return replace(record, result=failure or record.result or "killed", status=EXIT_KILLED, ended=now())
    status = containers.exit_status(engine, record.container) if record.shim_pid else None
    result = "lost" if status is None else f"exit {status}"
    return replace(record, result=result, status=EXIT_KILLED if status is None else status, ended=now())


def _remove(config: Config, record: Record, forget: bool) -> None:
    engine = Engine(config.docker)
    containers.remove(engine, record.container)
    others = (records.load(name) for name in records.names(record.job) if name != record.container)
    if record.is_reusable and not any(other and other.is_reusable for other in others):
        copies.remove_states(engine, record.uid, record.job)
    if record.stays_known and not forget:
        records.save_ended(record)
    # One without a user was a spare that no task has had.
    if records.delete(record.container) and record.uid >= 0:
        _audit(config, record)


def turn(record: Record) -> "threading.Lock":
    """Held while a container is ended, or entered."""
    return _finishing.setdefault(record.container, threading.Lock())


def finish(
    config: Config, known: Record, grace: float = 5, forget: bool = False, failure: str = "", only_if_idle: bool = False
) -> None:
    """Ends a container and removes it, apart from what is to stay until `forget`.

    The record stays until Docker has confirmed the removal, so a failure here is tried again.
    """
    with turn(known):
        record = records.load(known.container)
        if record and only_if_idle and not record.ended and not record.is_idle() and (shim := record.shim()):
            shim.close()
            return
        if record and not record.ended:
            record = _with_outcome(Engine(config.docker), record, grace, failure, not (forget or failure))
            forget = forget or bool(failure) or not record.shim_pid
            with contextlib.suppress(OSError):
                os.unlink(record.door)
            STATUSES.append((record.container, record.status))
            # Before Docker forgets its status, in case we are killed in between.
            if record.stays_known and not forget:
                records.save(record)
        if record and (forget or not record.stays_in_docker):
            _remove(config, record, forget)
        if forget:
            records.forget_ended(known.job, known.container)


def _job_runs_here(record: Record) -> bool:
    return bool(record.step_cgroup) and cgroups.is_populated(os.path.dirname(record.step_cgroup))


def _job_has_ended(record: Record) -> bool:
    """As a rule the epilog comes first. Without an extern step, only the controller knows if another step may come."""
    if _job_runs_here(record):
        _idle_jobs.pop(record.job, None)
        return False
    since, due = _idle_jobs.setdefault(record.job, (time.monotonic(), time.monotonic() + 1))
    if time.monotonic() < due:
        return False
    if controller.has_ended(record.job):
        return True
    _idle_jobs[record.job] = since, time.monotonic() + min(time.monotonic() - since, 60)
    return False


def reap_records(config: Config, in_use: Callable[[str], bool]) -> None:
    """Containers from before a restart go on while their tasks do."""
    failure = None
    waiting = [record for job in records.jobs_with_ended() for record in records.ended(job, 1) or [Record("", job)]]
    for record in waiting:
        if _job_has_ended(record):
            records.forget_ended(record.job)
    for record in filter(None, (records.load(name) for name in records.names() if not in_use(name))):
        waiting.append(record)
        if shim := record.shim():
            shim.close()
            if _job_runs_here(record) and not (record.is_reusable and record.is_idle()):
                continue
        try:
            finish(
                config,
                record,
                grace=0,
                forget=bool(record.ended) and _job_has_ended(record),
                only_if_idle=_job_runs_here(record),
            )
        except SdockerError as error:
            failure = SdockerError(f"{record.container}: {error.message}")
    for job in {*_idle_jobs} - {record.job for record in waiting}:
        del _idle_jobs[job]
    # One container that is stuck must not keep the others waiting.
    if failure:
        raise failure


def reap_strays(config: Config, in_use: Callable[[str], bool]) -> None:
    """A hung Docker can create a container long after we gave up on it."""
    engine = Engine(config.docker)
    # In random order, so that one that is stuck doesn't always end the pass before the same others.
    found = sorted(containers.names(engine), key=lambda _: random.random())
    known = {*records.names(), *copies.SOURCES}
    for name in found:
        ours = OURS.fullmatch(name)
        if ours and not in_use(ours[1]) and name not in known:
            containers.remove(engine, name)


def reap_job_files() -> None:
    """The prolog's records of jobs whose epilog was missed."""
    for path in glob.glob(f"{JOBS}/*"):
        if _age(path) > 60 and not cgroups.has_steps(os.path.basename(path)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _age(path: str) -> float:
    try:
        return time.time() - os.stat(path).st_mtime
    except FileNotFoundError:
        return 0
