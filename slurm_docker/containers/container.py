"""A container that this sdockerd starts, and the tasks that it starts it for."""

import contextlib
import dataclasses
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

from ..common.errors import SdockerError
from ..images import space
from ..plan.model import Plan
from ..privileged.mounts import Helpers
from ..privileged.process import Process, move_to_task, verify_dev, verify_shim
from ..rootfs import overrides
from ..runtime import containers, sandbox
from ..runtime.api import Engine
from ..runtime.statedir import StateDirectory
from ..slurm.cgroups import Cgroup
from ..wire import schema
from ..wire.config import Config
from ..wire.container_record import Details, Keep, Record
from ..wire.helpers import Attachment
from ..wire.run import RunRequest
from ..wire.values import Mount
from . import records
from .lifecycle import Lifecycle, now
from .states import UNUSED
from .supervisor import Supervisor

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Task:
    process: Process
    # Where its command goes.
    cgroups: Sequence[Cgroup]
    step_cgroup: str
    request: RunRequest
    attachments: Sequence[Attachment] = ()
    cpus: tuple[int, ...] = ()
    # A detached command's, which then stands for the task.
    monitor: Process | None = None

    def has_ended(self, within: float | None = 0) -> bool:
        return (self.monitor or self.process).wait(within)

    def close(self) -> None:
        if self.monitor:
            self.monitor.close()

    def adopt(self, record: Record, connection: socket.socket, pid: int) -> socket.socket:
        """Moves a held monitor into the task's cgroups. Only then may the client have its connection."""
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(connection)
            monitor = on_failure.enter_context(contextlib.closing(Process(pid)))
            if monitor.status()["PPid"] != [str(record.shim_pid)]:
                raise sandbox.lost()
            move_to_task(monitor, self.process, self.cgroups)
            on_failure.pop_all()
        if self.request.detach:
            self.monitor = monitor
        else:
            monitor.close()
        return connection


@dataclasses.dataclass(frozen=True)
class Services:
    """What all containers of one sdockerd share."""

    state: StateDirectory
    lifecycle: Lifecycle
    helpers: Helpers


def _keep(request: RunRequest) -> Keep:
    if request.reuse != "never" or request.saves:
        return "files"
    if request.metadata.remove:
        return "nothing"
    return "record" if request.log_driver == "none" else "log"


def _owner_fields(plan: Plan, first: Task, container_id: str) -> dict[str, Any]:
    """Those of its record that a spare lacks."""
    request, allocation = first.request, plan.allocation
    return {
        "keep": _keep(request),
        "name": plan.name or f"job{allocation.job}_{container_id[:6]}",
        "step": allocation.step,
        "step_cgroup": first.step_cgroup,
        "launch": request.task.launch and f"{allocation.step}:{request.task.launch}",
        "uid": plan.identity.uid,
        "user": plan.identity.name,
        "image": plan.image.name,
        "image_id": plan.image.id,
        "gpus": tuple(gpu.uuid for gpu in plan.gpus),
        "created_ns": time.time_ns(),
        "started": now(),
        "raw_details": schema.dump(Details(plan.describe(), request.metadata)),
    }


class Container:
    """Its sandbox needs only the plan. The first task then brings the mounts."""

    def __init__(self, config: Config, services: Services, plan: Plan, step_cgroup: str) -> None:
        self.config, self.services, self.plan = config, services, plan
        self.lifecycle, self.engine = services.lifecycle, Engine(config.docker, services.lifecycle.docker)
        self.lock = threading.Lock()
        # Tasks with an equal key may share it, if their ranks differ.
        self.key: object = None
        self.tasks: list[Task] = []
        self.ranks: set[str] = set()
        self.control: socket.socket | None = None
        self.was_spare = False
        # Its files are kept only for its own client to save, in case sdockerd is restarted before that.
        self.is_only_saved = False
        self.warnings: tuple[str, ...] = ()
        self.failure: SdockerError | None = None
        container_id = sandbox.new_id()
        self.name = sandbox.docker_name(records.PREFIX, plan, container_id)
        # As the life cycle last returned it.
        self.record = Record(self.name, plan.allocation.job, "waiting", id=container_id, step_cgroup=step_cgroup)

    def is_lost(self) -> bool:
        """Whether its start has failed, or its shim has hung up."""
        poller = select.poll()
        if self.control and self.control.fileno() >= 0:
            poller.register(self.control, 0)
        return bool(self.failure or poller.poll(0))

    def _verified_control(self, shim: Process, listener: socket.socket, is_probe: bool) -> socket.socket:
        """Docker's start returns when runc is about to execute the shim, and the shim's call shows that it has."""
        with contextlib.ExitStack() as on_failure:
            control = on_failure.enter_context(sandbox.accept(listener, shim.pidfd))
            if sandbox.peer(control)[0] != shim.pid:
                raise sandbox.lost()
            verify_shim(shim, self.plan.identity, self.services.state.shim())
            if is_probe:
                verify_dev(shim)
            on_failure.pop_all()
        return control

    def _start_verified(self, name: str, config: dict[str, Any], listener: socket.socket) -> socket.socket:
        is_probe = name != self.name
        config["HostConfig"]["AutoRemove"] = is_probe
        try:
            pid = containers.start(self.engine, name, config, unknown_image=is_probe)
            if not pid:
                raise sandbox.lost()
            with contextlib.closing(Process(pid)) as shim:
                if not is_probe:
                    self.record = self.lifecycle.note_shim(self.record, pid, shim.birth())
                return self._verified_control(shim, listener, is_probe)
        except (SdockerError, OSError):
            if is_probe:
                with contextlib.suppress(SdockerError):
                    containers.remove(self.engine, name)
            raise

    def start_sandbox(self) -> socket.socket:
        """With the lock held. Nothing of a user's is in it yet, and nothing runs but the shim."""
        self.lifecycle.create(self.record)
        state = self.services.state
        files, self.warnings = overrides.mounts(self.config, state, self.plan, self.name, self._start_verified)
        if self.plan.host_ipc:
            # Docker would bind the host's, and runc follows an image's symlinks into it, creating files as root.
            files.append(Mount("tmpfs", "/dev/shm"))
        self.control = sandbox.start(self.config, state, self.plan, self.name, files, self._start_verified)
        return self.control

    def _claim(self, plan: Plan, first: Task) -> socket.socket:
        self.plan, fields = plan, _owner_fields(plan, first, self.record.id)
        self.is_only_saved = first.request.saves and first.request.reuse == "never"
        if self.control:
            self.record = self.lifecycle.claim(self.name, **fields)
            return self.control
        self.record = dataclasses.replace(self.record, state="starting", **fields)
        return self.start_sandbox()

    def _start(self, plan: Plan, first: Task) -> None:
        space.require_space(self.engine, self.config, pulling=False)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, task_namespace := first.process.mount_namespace())
            helper = stack.enter_context(self.services.helpers.one())
            control = self._claim(plan, first)
            supervisor = Supervisor(self.record)
            shim = stack.enter_context(supervisor.process())
            if shim is None:
                raise sandbox.lost()
            stack.callback(os.close, container_namespace := shim.mount_namespace())
            helper.attach(plan, first.attachments, task_namespace, container_namespace)
        sandbox.give_exec_socket(control, supervisor.exec_socket)
        sandbox.linger(control, self.record.keep == "files")
        self.record = self.lifecycle.open_to_tasks(self.name)

    def add_task(self, plan: Plan, task: Task, starts: threading.Semaphore) -> socket.socket:
        """Returns the socket of a monitor that sits in the task's cgroups. The first task starts the container."""
        with self.lock:
            if self.failure:
                raise SdockerError(self.failure.message, self.failure.hint)
            try:
                if self.record.state in UNUSED:
                    with starts:
                        task.process.confirm()
                        self._start(plan, task)
                assert self.control
                held = sandbox.hold_task(self.control, self.plan.hard_limits)
            except (SdockerError, OSError) as error:
                # If this task died before anything was started, the next rank starts the container.
                if self.lifecycle.is_attended(self.name) or not task.has_ended():
                    self.failure = error if isinstance(error, SdockerError) else sandbox.lost()
                raise
        return task.adopt(self.record, *held)

    def release(self) -> None:
        if self.control:
            self.control.close()
        if not self.lifecycle.is_attended(self.name):
            return
        # A monitor ends a moment after its client. One that is still there then is another step's.
        deadline = time.monotonic() + (0.5 if self.record.keep == "files" and not self.failure else 0)
        while time.monotonic() < deadline and not Supervisor(self.record).is_idle():
            time.sleep(0.005)
        try:
            self.lifecycle.release(self.config, self.name, self.failure.message if self.failure else "")
            if self.is_only_saved:
                self.lifecycle.forget(self.config, self.name)
        except SdockerError as error:
            log.warning("%s stays for now: %s", self.name, error.message)
        self.services.helpers.keep_one_ready()
