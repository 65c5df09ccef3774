"""Finds the containers that nobody is left to end. As a rule their own threads, or the epilog, come first."""

import contextlib
import glob
import os
import random
import time
from collections.abc import Callable

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..runtime import containers
from ..runtime.api import Engine
from ..slurm.jobs import JobWatch
from ..wire.config import Config
from ..wire.container_record import Record
from . import records
from .lifecycle import Lifecycle
from .planning import PROLOG_RECORDS


def impatient(config: Config) -> Config:
    """For cleaning up, which can be tried again."""
    return replace(config, docker=replace(config.docker, timeout_seconds=min(config.docker.timeout_seconds, 10)))


class Reaper:
    def __init__(self, lifecycle: Lifecycle, jobs: JobWatch) -> None:
        self.lifecycle, self.records, self.jobs = lifecycle, lifecycle.records, jobs

    def _reap(self, config: Config, record: Record) -> None:
        """Containers from before a restart go on while their tasks do."""
        name, job = record.container, (record.job, record.step_cgroup)
        if record.state == "running" and self.jobs.runs_here(*job):
            self.lifecycle.end_if_idle(config, name)
        elif record.state not in ("starting", "running") and self.jobs.has_ended(*job):
            self.lifecycle.forget(config, name)
        else:
            self.lifecycle.end(config, name)

    def _forget_removed(self, job: int) -> None:
        any_one = next(filter(None, map(self.records.get, self.records.removed_names(job))), None)
        if self.jobs.has_ended(job, any_one.step_cgroup if any_one else ""):
            self.lifecycle.forget_removed(job)

    def reap_records(self, config: Config) -> None:
        self.records.write_remembered()
        jobs, failure = {*self.records.jobs_with_removed()}, None
        for job in jobs:
            self._forget_removed(job)
        for name in self.records.names():
            if not self.lifecycle.is_attended(name) and (record := self.records.get(name)):
                jobs.add(record.job)
                try:
                    self._reap(config, record)
                except SdockerError as error:
                    # One container that is stuck must not keep the others waiting.
                    failure = SdockerError(f"{name}: {error.message}")
        self.jobs.keep_only(jobs)
        if failure:
            raise failure

    def reap_strays(self, config: Config, is_spared: Callable[[str], bool]) -> None:
        """A hung Docker can create a container long after we gave up on it."""
        engine = Engine(config.docker, self.lifecycle.docker)
        found = containers.names(engine)
        # So that one that is stuck doesn't always end the pass before the same others.
        random.shuffle(found)
        for name in found:
            if not records.NAME.fullmatch(name) or is_spared(name):
                continue
            if not any(known.endswith(name[-12:]) for known in self.records.names()):
                containers.remove(engine, name)
                self.lifecycle.supervisor(Record(name, 0, "unknown")).remove_exec_socket()

    def reap_prolog_records(self) -> None:
        """Those of jobs whose epilog was missed."""
        for path in glob.glob(f"{PROLOG_RECORDS}/*"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                if os.stat(path).st_mtime < time.time() - 60 and not self.jobs.has_steps(int(os.path.basename(path))):
                    os.unlink(path)
