"""The task for which a root file system is made."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..images.store import ImageStore
from ..privileged.children import Answer
from ..privileged.process import Process, move_to_task
from ..slurm.cgroups import Cgroup
from ..wire import helpers as jobs
from ..wire.values import Allocation, Identity
from .helpers import SECONDS, Helper, Helpers


@dataclass(frozen=True)
class Requester:
    helpers: Helpers
    store: ImageStore
    process: Process
    identity: Identity
    hard_limits: tuple[int, ...]
    allocation: Allocation
    cgroups: Sequence[Cgroup]
    # Those that last as long as the job, if it has any.
    lasting_cgroups: Callable[[], Sequence[Cgroup] | None]
    # Gives the name that an image's file has now, and the task's handle on it.
    open_file: Callable[[str], tuple[str, int]]

    def waiting(self) -> None:
        """Raises if the task has gone."""
        self.store.peer.progress("")

    @contextlib.contextmanager
    def started(
        self, job: Callable[[jobs.Caller], object], handles: Sequence[int | None], cgroups: Sequence[Cgroup] = ()
    ) -> Iterator[Helper]:
        """A helper that has been given its job. With `cgroups`, all that it starts is the job's."""
        with self.helpers.one() as helper:
            if cgroups:
                move_to_task(helper.process, self.process, cgroups)
            namespace = self.process.mount_namespace()
            try:
                helper.give(job(jobs.Caller(self.identity, namespace, self.hard_limits)), [namespace, *handles])
            finally:
                os.close(namespace)
            yield helper

    def call(
        self,
        job: Callable[[jobs.Caller], object],
        handles: Sequence[int | None],
        cgroups: Sequence[Cgroup] = (),
        seconds: float | None = SECONDS,
    ) -> Answer:
        with self.started(job, handles, cgroups) as helper:
            return helper.answer(self.waiting, seconds)
