"""Containers begun ahead of time, so that a job's next step with the same plan needn't wait for Docker."""

import os
import threading
import time

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import is_within
from ..plan.model import Plan
from ..slurm import cgroups
from ..wire.config import Config
from .container import Container, Services, Task

# After a longer step, the wait for Docker no longer matters.
SECONDS = 60
PER_USER = 16


def _blank(plan: Plan) -> Plan:
    """Without what comes into a container only after Docker has started it."""
    over_accounts = [m for m in plan.mounts if any(is_within(path, m.target) for path in ("/etc/passwd", "/etc/group"))]
    plan = replace(plan, allocation=replace(plan.allocation, step=""), mounts=tuple(over_accounts))
    return replace(plan, workdir="", name="", warnings=(), memory_limit=0)


def _may_recur(plan: Plan, task: Task) -> bool:
    # A spec's hooks could disturb the device while the step uses it.
    if task.request.reuse != "never" or task.request.detach or any(device.by_cdi for device in plan.devices):
        return False
    # A bare srun has no next step, and is its job's first with no script beside it.
    job = os.path.dirname(task.step_cgroup)
    has_script = any(os.path.isdir(f"{job}/step_{name}") for name in ("batch", "interactive"))
    # The job's end may be what ended the step.
    return (has_script or plan.allocation.step != "0") and cgroups.is_populated(job)


class Spares:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._lock = threading.Lock()
        self._waiting: list[Container] = []
        # Those that wait or are being ended, which count against no limit.
        self.names: set[str] = set()

    def take(self, config: Config, plan: Plan) -> Container | None:
        """One that is still being begun holds its lock, so its first task waits for that."""
        blank = _blank(plan)
        with self._lock:
            for spare in self._waiting:
                if spare.plan == blank and spare.config == config and not spare.is_lost():
                    self._waiting.remove(spare)
                    spare.was_spare = True
                    return spare
        return None

    def _drop(self, spare: Container) -> None:
        with self._lock:
            if spare not in self._waiting:
                return
            self._waiting.remove(spare)
        with spare.lock:
            spare.release()

    def drop_all(self, uid: int) -> None:
        """They would keep their images from being removed."""
        for spare in [each for each in self._waiting if each.plan.identity.uid == uid]:
            self._drop(spare)

    def _keep(self, spare: Container, turn: threading.Semaphore) -> None:
        try:
            try:
                spare.start_sandbox()
            except Exception as error:
                spare.failure = error if isinstance(error, SdockerError) else SdockerError(str(error), "try again")
            finally:
                spare.lock.release()
                turn.release()
            job, deadline = os.path.dirname(spare.record.step_cgroup), time.monotonic() + SECONDS
            while (
                spare in self._waiting
                and not spare.is_lost()
                and time.monotonic() < deadline
                and cgroups.is_populated(job)
            ):
                time.sleep(0.1)
        finally:
            try:
                self._drop(spare)
            finally:
                self.names.discard(spare.name)

    def offer(self, config: Config, plan: Plan, task: Task, turn: threading.Semaphore) -> None:
        if not (config.docker.spare_containers and _may_recur(plan, task)):
            return
        spare = Container(config, self._services, _blank(plan), task.step_cgroup)
        with self._lock:
            others = [each.plan for each in self._waiting if each.plan.identity.uid == plan.identity.uid]
            if spare.plan in others or len(others) >= PER_USER or not turn.acquire(blocking=False):
                return
            spare.lock.acquire()
            self.names.add(spare.name)
            self._waiting.append(spare)
            try:
                threading.Thread(target=self._keep, args=(spare, turn), daemon=True).start()
            except RuntimeError:
                self.names.discard(self._waiting.pop().name)
                turn.release()
