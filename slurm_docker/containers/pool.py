"""The containers that this sdockerd's clients are in, and which tasks share one."""

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan.model import Plan
from ..wire.config import Config
from ..wire.container_record import Record
from .container import Container, Services, Task
from .states import WITH_FILES

# Docker slows down for everyone under many starts at once, so each user's queue up.
STARTS_PER_USER = 4


def name_taken(name: str, container_id: str) -> SdockerError:
    return SdockerError(
        f'the name "{name}" is already in use by container {container_id[:12]} of this job',
        f"choose another, or remove that one: sdocker rm -f {name}",
    )


def _is_same_launch(one: Task, other: Task) -> bool:
    launch = one.request.task.launch
    return bool(launch) and (launch, one.step_cgroup) == (other.request.task.launch, other.step_cgroup)


def _check_name(plan: Plan, task: Task, own: Sequence[Container]) -> None:
    """Not by the records, which a container that is starting may not have yet."""
    for container in own:
        if container.record.job == plan.allocation.job and not container.failure:
            for other in container.tasks:
                if other.request.name == plan.name and not other.has_ended() and not _is_same_launch(task, other):
                    raise name_taken(plan.name, container.record.id)


def _shared(key: object, rank: str, own: Sequence[Container]) -> Container | None:
    # A rank that comes twice is running a second `sdocker run` line.
    fitting = (each for each in own if each.tasks and not each.failure and each.key == key and rank not in each.ranks)
    return next(fitting, None)


def _files_key(plan: Plan, task: Task) -> object:
    """As in pyxis, a node's containers of one name have the same files, and so do those of a step that is saved."""
    request = task.request
    if request.reuse != "never":
        return plan.allocation.job, plan.image.files, plan.name
    return (task.step_cgroup, plan.image.files) if request.saves else None


class Pool:
    def __init__(self, services: Services) -> None:
        self.services, self.lifecycle = services, services.lifecycle
        self._lock = threading.Lock()
        self._containers: dict[str, Container] = {}
        self._starts: dict[int, threading.Semaphore] = {}

    def starts(self, uid: int) -> threading.Semaphore:
        return self._starts.setdefault(uid, threading.Semaphore(STARTS_PER_USER))

    def is_ending(self, name: str) -> bool:
        """Whether its tasks have ended, and their threads are about to release it."""
        with self._lock:
            return name in self._containers and all(task.has_ended() for task in self._containers[name].tasks)

    def cpus_for(self, task: Task) -> tuple[int, ...]:
        """Those of the task's that the fewest other containers have, so that parallel ones with --cpus spread out."""
        if not task.request.cpus:
            return ()
        own = sorted(os.sched_getaffinity(task.process.pid))
        with self._lock:
            others = (other for each in self._containers.values() for other in each.tasks if not other.has_ended())
            taken = collections.Counter(cpu for other in others for cpu in other.cpus)
            task.cpus = tuple(sorted(own, key=taken.__getitem__)[: task.request.cpus])
        return task.cpus

    def _check_count(self, config: Config, job: int, own: Sequence[Container]) -> None:
        # The job's records include the ended containers that Docker still has.
        count = max(len(own), len(self.lifecycle.records.names(job)))
        if count >= config.limits.containers_per_user:
            raise SdockerError(
                f"you have {count} containers on this node, the site's limit",
                "wait for some to end, or remove ended ones: sdocker container prune",
            )

    def _kept(self, plan: Plan, task: Task) -> Iterator[Record]:
        by_name = task.request.reuse != "never"
        for record in self.lifecycle.records.each(plan.allocation.job):
            is_same = record.name == plan.name if by_name else record.step_cgroup == task.step_cgroup
            is_same &= (record.uid, record.lower) == (plan.identity.uid, plan.image.files)
            if is_same and record.keep == "files" and record.state in WITH_FILES:
                yield record

    def _choose(self, config: Config, plan: Plan, task: Task, sources: object, directory: str) -> Container:
        request = task.request
        key = (request.task.launch, request.metadata, replace(plan, warnings=()), sources)
        own = [each for each in self._containers.values() if each.plan.identity.uid == plan.identity.uid]
        if request.task.launch and (container := _shared(key, request.task.rank, own)):
            return container
        if plan.name and request.reuse in ("never", "create"):
            _check_name(plan, task, own)
        self._check_count(config, plan.allocation.job, own)
        files_key = _files_key(plan, task)
        siblings: Iterator[Record] = (
            each.record for each in own if files_key and each.files_key == files_key and each.tasks
        )
        # Another rank's container may have started and ended since this one's request was decided.
        siblings = itertools.chain(siblings, self._kept(plan, task) if files_key else ())
        directory = directory or next((record.directory for record in siblings), "")
        container = Container(config, self.services, plan, task, directory)
        container.key, container.files_key = key, files_key
        self._containers[container.name] = container
        return container

    @contextlib.contextmanager
    def container_for(
        self, config: Config, plan: Plan, task: Task, sources: object, directory: str
    ) -> Iterator[Container]:
        """A container lives while one of its tasks is in here, never by a count of ranks that may not come.

        `sources` is equal for tasks that mount the same files. `directory` has changes to go on with, if any.
        """
        with self._lock:
            container = self._choose(config, plan, task, sources, directory)
            container.tasks.append(task)
            container.ranks.add(task.request.task.rank)
        try:
            yield container
        finally:
            with self._lock:
                container.tasks = [each for each in container.tasks if each is not task]
                is_last = not container.tasks
            if is_last:
                try:
                    container.release()
                finally:
                    with self._lock:
                        del self._containers[container.name]
