"""A container that this sdockerd starts, and the tasks that it starts it for."""

import contextlib
import dataclasses
import functools
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ..common.errors import SdockerError
from ..images import space
from ..plan.model import Plan
from ..privileged.process import Process, move_to_task, raise_limits, verify_shim
from ..rootfs.root import Parts, Root
from ..runtime import containers, sandbox, shapes
from ..runtime.api import Engine
from ..runtime.statedir import StateDirectory
from ..slurm.cgroups import Cgroup
from ..wire import schema
from ..wire.config import Config
from ..wire.container_record import Details, Keep, Record
from ..wire.helpers import Attachment
from ..wire.run import RunRequest
from . import files, records
from .lifecycle import Lifecycle, now
from .sandboxes import Sandboxes
from .supervisor import Supervisor

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Task:
    process: Process
    # Where its command goes.
    cgroups: Sequence[Cgroup]
    step_cgroup: str
    request: RunRequest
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
    sandboxes: Sandboxes
    # Tells the threads that keep sandboxes ready, hold images and remove files that there is work for them.
    changed: Callable[[], None]


def _keep(request: RunRequest) -> Keep:
    if request.reuse != "never" or request.saves:
        return "files"
    if request.metadata.remove:
        return "nothing"
    return "record" if request.log_driver == "none" else "log"


def _is_saver(request: RunRequest) -> bool:
    return request.saves and request.task.variables.get("SLURM_LOCALID", "0") == "0"


def _first_record(plan: Plan, first: Task, container_id: str, directory: str) -> Record:
    request, allocation = first.request, plan.allocation
    return Record(
        container=records.new_name(allocation.job, plan.name, container_id),
        job=allocation.job,
        state="starting",
        keep=_keep(request),
        id=container_id,
        name=plan.name or f"job{allocation.job}_{container_id[:6]}",
        step=allocation.step,
        step_cgroup=first.step_cgroup,
        launch=request.task.launch and f"{allocation.step}:{request.task.launch}",
        uid=plan.identity.uid,
        user=plan.identity.name,
        image=plan.image.name,
        image_id=plan.image.id,
        lower=plan.image.files,
        directory=directory or f"{allocation.job}-{container_id[:12]}",
        gpus=tuple(gpu.uuid for gpu in plan.gpus),
        created_ns=time.time_ns(),
        started=now(),
        raw_details=schema.dump(Details(plan.describe(), request.metadata)),
    )


class Container:
    def __init__(self, config: Config, services: Services, plan: Plan, first: Task, directory: str) -> None:
        """`directory` has the changes that it is to go on with, if any."""
        self.config, self.services, self.plan = config, services, plan
        self.lifecycle, self.engine = services.lifecycle, Engine(config.docker, services.lifecycle.docker)
        self.lock = threading.Lock()
        # Tasks with an equal key may share it, if their ranks differ.
        self.key: object = None
        # Containers with an equal one have the same changes.
        self.files_key: object = None
        self.tasks: list[Task] = []
        self.ranks: set[str] = set()
        # Whether it has the task that saves its step's files, which are kept for nothing else.
        self.has_saver = False
        self.warnings: tuple[str, ...] = ()
        self.failure: SdockerError | None = None
        self.sandbox = services.sandboxes.take(shapes.of_plan(config, plan))
        # As the life cycle last returned it.
        self.record = _first_record(plan, first, self.sandbox.id, directory)
        self.name = self.record.container

    def _claim_sandbox(self) -> socket.socket:
        """Returns once its shim is known to have only the caller's rights."""
        blank = self.sandbox
        self.record = dataclasses.replace(self.record, shim_pid=blank.pid, shim_birth=blank.birth)
        self.lifecycle.create(self.record)
        control = blank.start(self.engine, self.services.state)
        if not self.record.shim_pid:
            self.record = self.lifecycle.note_shim(self.record, blank.pid, blank.birth)
        with Supervisor(self.record).process() as shim:
            if shim is None:
                raise sandbox.lost()
            raise_limits(shim, self.plan.hard_limits)
            sandbox.give_identity(control, self.plan.identity)
            verify_shim(shim, self.plan.identity)
        return control

    def _start(self, task: Task, root: Root, parts: Parts) -> "Future[socket.socket]":
        """Returns the first task's monitor. The kernel takes some 15 ms to move it, in which the mounts are made."""
        space.require_space(self.engine, self.config, pulling=False)
        control = self._claim_sandbox()
        with ThreadPoolExecutor(1) as mover, contextlib.ExitStack() as on_failure:
            monitor = mover.submit(task.adopt, self.record, *sandbox.hold_task(control, self.plan.hard_limits))
            on_failure.callback(lambda: None if monitor.exception() else monitor.result().close())
            self._assemble(control, root, parts)
            on_failure.pop_all()
        return monitor

    def _assemble(self, control: socket.socket, root: Root, parts: Parts) -> None:
        directory = files.directory_of(self.record, self.config, self.engine)
        supervisor = Supervisor(self.record)
        with self.lifecycle.lock(directory), contextlib.ExitStack() as stack:
            namespace = stack.enter_context(supervisor.mount_namespace())
            if namespace is None:
                raise sandbox.lost()
            sibling = files.sibling_of(self.record, self.lifecycle.records, stack)
            self.warnings = root.assemble(self.plan, parts, namespace, directory, sibling)
            if parts.user_namespace is not None:
                sandbox.give_user_namespace(control, self.plan, parts.user_namespace)
            for server in parts.lower.files.servers if parts.lower.files else ():
                sandbox.watch(control, server)
            sandbox.give_exec_socket(control, supervisor.exec_socket)
            sandbox.linger(control, self.record.keep == "files")
            self.record = self.lifecycle.open_to_tasks(self.name)

    def add_task(
        self, task: Task, root: Root, attachments: Sequence[Attachment], starts: threading.Semaphore
    ) -> socket.socket:
        """Returns the socket of a monitor that sits in the task's cgroups. The first task starts the container."""
        adopted: Callable[[], socket.socket]
        with self.lock:
            self.has_saver |= task.request.reuse == "never" and _is_saver(task.request)
            if self.failure:
                raise SdockerError(self.failure.message, self.failure.hint)
            try:
                if self.record.state == "starting":
                    with root.parts(self.plan, attachments) as parts, starts:
                        task.process.confirm()
                        adopted = self._start(task, root, parts).result
                    self.services.changed()
                else:
                    assert self.sandbox.control
                    held = sandbox.hold_task(self.sandbox.control, self.plan.hard_limits)
                    adopted = functools.partial(task.adopt, self.record, *held)
            except (SdockerError, OSError) as error:
                # If this task died before anything was started, the next rank starts the container.
                if self.lifecycle.is_attended(self.name) or not task.has_ended():
                    self.failure = error if isinstance(error, SdockerError) else sandbox.lost()
                raise
        return adopted()

    def release(self) -> None:
        self.sandbox.close()
        try:
            if self.lifecycle.is_attended(self.name):
                self._end()
            elif self.sandbox.control:
                containers.remove(self.engine, self.sandbox.name)
        except SdockerError as error:
            log.warning("%s stays for now: %s", self.name, error.message)
        finally:
            self.services.sandboxes.let_go(self.sandbox)
            self.services.changed()

    def _end(self) -> None:
        # A monitor ends a moment after its client. One that is still there then is another step's.
        deadline = time.monotonic() + (0.5 if self.record.keep == "files" and not self.failure else 0)
        while time.monotonic() < deadline and not Supervisor(self.record).is_idle():
            time.sleep(0.005)
        self.lifecycle.release(self.config, self.name, self.failure.message if self.failure else "")
        if self.has_saver:
            self._forget_saved()

    def _forget_saved(self) -> None:
        """With the step's other containers that have ended, whose files had to stay for a saver that came late."""
        self.lifecycle.forget(self.config, self.name)
        for record in self.lifecycle.records.each(self.record.job):
            if record.state == "kept" and record.directory == self.record.directory:
                self.lifecycle.forget(self.config, record.container)
