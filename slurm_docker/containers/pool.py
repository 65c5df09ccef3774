"""sdockerd's running containers, and which tasks share one."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Literal

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan.model import Plan
from ..runtime.statedir import StateDirectory
from ..wire.config import Config
from . import handles, records
from .container import Client, Container
from .spares import Spares

# Docker slows down for everyone under many starts at once, so each user's queue up.
STARTS_PER_USER = 4


def name_taken(name: str, container_id: str) -> SdockerError:
    return SdockerError(
        f'the name "{name}" is already in use by container {container_id[:12]} of this job',
        f"choose another, or remove that one: sdocker rm -f {name}",
    )


class Pool:
    def __init__(self, state: StateDirectory) -> None:
        self._state = state
        self.spares = Spares(state)
        self._lock = threading.Lock()
        self._containers: dict[str, Container] = {}
        self._turns: dict[int, threading.Semaphore] = collections.defaultdict(
            lambda: threading.Semaphore(STARTS_PER_USER)
        )

    def in_use(self, name: str) -> bool:
        with self._lock:
            return name in self._containers or name in self.spares.names

    def phase(self, name: str) -> Literal["starting", "running", "ending", "absent"]:
        with self._lock:
            if (container := self._containers.get(name)) is None:
                return "starting" if name in self.spares.names else "absent"
            return "ending" if not container.has_tasks else "running" if container.is_furnished else "starting"

    def close_to_ranks(self, name: str) -> None:
        with self._lock:
            if name in self._containers:
                self._containers[name].key = None

    def cpus_for(self, client: Client) -> tuple[int, ...]:
        """Those of the task's that the fewest other containers have, so that parallel ones with --cpus spread out."""
        if not client.request.cpus:
            return ()
        own = sorted(os.sched_getaffinity(client.process.pid))
        with self._lock:
            others = (other for each in self._containers.values() for other in each.clients if not other.holder.wait(0))
            taken = collections.Counter(cpu for other in others for cpu in other.cpus)
            client.cpus = tuple(sorted(own, key=taken.__getitem__)[: client.request.cpus])
        return client.cpus

    def _choose(self, config: Config, plan: Plan, client: Client) -> Container:
        task = client.request.task
        key = (task.launch, client.request.metadata, replace(plan, warnings=()), handles.identities(client.attachments))
        own = [each for each in self._containers.values() if each.plan.identity.uid == plan.identity.uid]
        for each in own:
            # A rank that comes twice is running a second `sdocker run` line.
            if task.launch and each.clients and not each.failure and each.key == key and task.rank not in each.ranks:
                return each
        for each in own if plan.name and client.request.reuse in ("never", "create") else ():
            # Not by its record, which a container that is starting may not have yet.
            same = [c for c in each.clients if c.request.name == plan.name and not c.holder.wait(0)]
            strangers = [
                c
                for c in same
                if not task.launch or (c.request.task.launch, c.step_cgroup) != (task.launch, client.step_cgroup)
            ]
            if strangers and each.record.job == plan.allocation.job and not each.failure:
                raise name_taken(plan.name, each.record.id)
        # The job's records include the ended containers that Docker still has.
        if (
            count := max(len(own), len({*records.names(plan.allocation.job)} - self.spares.names))
        ) >= config.limits.containers_per_user:
            raise SdockerError(
                f"you have {count} containers on this node, the site's limit",
                "wait for some to end, or remove ended ones: sdocker container prune",
            )
        container = self.spares.take(config, plan) or Container(config, self._state, plan, client.step_cgroup)
        container.key = key
        self._containers[container.name] = container
        return container

    @contextlib.contextmanager
    def started(self, config: Config, plan: Plan, client: Client) -> Iterator[tuple[Container, threading.Semaphore]]:
        """A container lives while one of its clients has a started, never by a count of ranks that may not come."""
        with self._lock:
            container = self._choose(config, plan, client)
            container.clients.append(client)
            container.ranks.add(client.request.task.rank)
            turn = self._turns[plan.identity.uid]
        try:
            yield container, turn
        finally:
            with self._lock:
                container.clients = [each for each in container.clients if each is not client]
                last = not container.clients
            if last:
                try:
                    container.end()
                finally:
                    with self._lock:
                        del self._containers[container.record.container]
