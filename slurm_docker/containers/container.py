"""One container of sdockerd's, from its start to its end."""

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
from ..common.frozen import replace
from ..images import space
from ..plan.model import Plan
from ..privileged import mounts
from ..privileged.mounts import Attachment
from ..privileged.process import Process, move_to_task, verify_dev, verify_shim
from ..rootfs import overrides
from ..runtime import containers, sandbox
from ..runtime.api import Engine
from ..runtime.statedir import StateDirectory
from ..slurm.cgroups import Cgroup
from ..wire.config import Config
from ..wire.run import RunRequest
from ..wire.values import Mount
from . import reaper, records
from .records import Record

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Client:
    process: Process
    # Where its command goes.
    cgroups: Sequence[Cgroup]
    step_cgroup: str
    request: RunRequest
    attachments: Sequence[Attachment]
    cpus: tuple[int, ...] = ()
    # A detached command's, which then holds the started.
    monitor: Process | None = None

    @property
    def holder(self) -> Process:
        return self.monitor or self.process

    def close(self) -> None:
        if self.monitor:
            self.monitor.close()


def place_task(record: Record, client: Client, task: socket.socket, pid: int) -> socket.socket:
    """Moves a held monitor into the client's cgroups. Only then may the client have its socket."""
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(task)
        monitor = on_failure.enter_context(contextlib.closing(Process(pid)))
        if monitor.status()["PPid"] != [str(record.shim_pid)]:
            raise sandbox.lost()
        move_to_task(monitor, client.process, client.cgroups)
        on_failure.pop_all()
    if client.request.detach:
        client.monitor = monitor
    else:
        monitor.close()
    return task


class Container:
    """It is begun, which needs only the plan, and then furnished with the first client's mounts."""

    def __init__(self, config: Config, state: StateDirectory, plan: Plan, step_cgroup: str) -> None:
        self.config, self.state, self.plan = config, state, plan
        self.key: object = None
        self.clients: list[Client] = []
        self.ranks: set[str] = set()
        self.lock = threading.Lock()
        self.control: socket.socket | None = None
        self.is_furnished = self.recorded = self.was_spare = False
        self.warnings: tuple[str, ...] = ()
        self.failure: SdockerError | None = None
        container_id = sandbox.new_id()
        self.name = sandbox.docker_name(records.PREFIX, plan, container_id)
        self.record = Record(self.name, plan.allocation.job, step_cgroup=step_cgroup, id=container_id)

    def _assign(self, plan: Plan, first: Client) -> None:
        request, self.plan = first.request, plan
        stays, is_reusable = not request.metadata.remove, request.reuse != "never"
        self.record = replace(
            self.record,
            step=plan.allocation.step,
            step_cgroup=first.step_cgroup,
            uid=plan.identity.uid,
            user=plan.identity.name,
            image=plan.image.name,
            image_id=plan.image.id,
            gpus=tuple(gpu.uuid for gpu in plan.gpus),
            started=reaper.now(),
            name=plan.name or f"job{plan.allocation.job}_{self.record.id[:6]}",
            launch=request.task.launch and f"{plan.allocation.step}:{request.task.launch}",
            created_ns=time.time_ns(),
            stays_known=stays,
            stays_in_docker=stays and (is_reusable or plan.log_driver != "none"),
            is_reusable=is_reusable,
            packed=records.pack(plan, request.metadata),
        )

    @property
    def has_tasks(self) -> bool:
        return any(not client.holder.wait(0) for client in self.clients)

    def is_lost(self) -> bool:
        """Whether its start has failed, or its shim has hung up."""
        poller = select.poll()
        if self.control and self.control.fileno() >= 0:
            poller.register(self.control, 0)
        return bool(self.failure or poller.poll(0))

    def _start_verified(self, name: str, config: dict[str, Any], listener: socket.socket) -> socket.socket:
        engine = Engine(self.config.docker)
        is_probe = name != self.record.container
        config["HostConfig"]["AutoRemove"] = is_probe
        try:
            pid = containers.start(engine, name, config, unknown_image=is_probe)
            if not pid:
                raise sandbox.lost()
            with contextlib.closing(Process(pid)) as shim:
                if not is_probe:
                    self.record = replace(self.record, shim_pid=pid, shim_birth=shim.birth())
                    records.save(self.record)
                # Docker's start returns when runc is about to execute the shim, and the call shows that it has.
                control = sandbox.accept(listener, shim.pidfd)
                try:
                    if sandbox.peer(control)[0] != pid:
                        raise sandbox.lost()
                    verify_shim(shim, self.plan.identity, self.state.shim())
                    if is_probe:
                        verify_dev(shim)
                except BaseException:
                    control.close()
                    raise
                return control
        except (SdockerError, OSError):
            if is_probe:
                with contextlib.suppress(SdockerError):
                    containers.remove(engine, name)
            raise

    def begin(self) -> socket.socket:
        """With the lock held. Nothing of a user's is in it yet, and nothing runs but the shim."""
        records.save(self.record)
        self.recorded = True
        files, self.warnings = overrides.mounts(self.config, self.state, self.plan, self.name, self._start_verified)
        if self.plan.host_ipc:
            # Docker would bind the host's, and runc follows an image's symlinks into it, creating files as root.
            files.append(Mount("tmpfs", "/dev/shm"))
        self.control = sandbox.start(self.config, self.state, self.plan, self.name, files, self._start_verified)
        return self.control

    def _furnish(self, plan: Plan, client: Client) -> socket.socket:
        space.require_space(Engine(self.config.docker), self.config, pulling=False)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, caller_namespace := client.process.mount_namespace())
            helper = stack.enter_context(mounts.helper())
            self._assign(plan, client)
            if self.control:
                records.save(self.record)
            control = self.control or self.begin()
            shim = self.record.shim()
            if shim is None:
                raise sandbox.lost()
            stack.callback(shim.close)
            stack.callback(os.close, container_namespace := shim.mount_namespace())
            helper.attach(self.plan, client.attachments, caller_namespace, container_namespace)
        sandbox.open_door(control, self.record.door)
        sandbox.linger(control, self.record.is_reusable)
        self.is_furnished = True
        return control

    def add_task(self, plan: Plan, client: Client, turn: threading.Semaphore) -> socket.socket:
        """Returns the socket of a monitor that sits in the client's cgroups. The first task starts the container."""
        with self.lock:
            if self.failure:
                raise SdockerError(self.failure.message, self.failure.hint)
            try:
                control = self.control
                if not (control and self.is_furnished):
                    with turn:
                        client.process.confirm()
                        control = self._furnish(plan, client)
                task, pid = sandbox.hold_task(control, self.plan.hard_limits)
            except (SdockerError, OSError) as error:
                # If this client died before anything was started, the next rank starts the container.
                if self.recorded or not client.process.wait(0):
                    self.failure = error if isinstance(error, SdockerError) else sandbox.lost()
                raise
        return place_task(self.record, client, task, pid)

    def end(self) -> None:
        if self.control:
            self.control.close()
        if not self.recorded:
            return
        # If another step has joined it, the reaper takes over.
        joinable = self.record.is_reusable and not self.failure
        deadline = time.monotonic() + 0.5
        while joinable and not self.record.is_idle() and time.monotonic() < deadline:
            time.sleep(0.005)
        failure = f"failed: {self.failure.message}" if self.failure and not self.is_furnished else ""
        try:
            reaper.finish(self.config, self.record, 0 if self.failure else 5, failure=failure, only_if_idle=joinable)
        except SdockerError as error:
            log.warning("%s stays for now: %s", self.record.container, error.message)
        mounts.keep_one_ready()
