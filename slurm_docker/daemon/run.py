"""The handler of `run` and `exec`. It stays with a task that it starts a container for, until that task has ended."""

import contextlib
from collections.abc import Sequence

from ..common.errors import SdockerError
from ..containers import extern, handles, reuse, spares
from ..containers.container import Container, Task
from ..containers.planning import Planner
from ..plan.model import Plan
from ..slurm import cgroups
from ..wire import shim_protocol
from ..wire.container_record import Record
from ..wire.run import Handles, RunRequest, Started
from .context import Context


def _task(context: Context, request: RunRequest) -> Task:
    place = context.place
    destination = cgroups.of_extern_step(context.membership, place) if request.detach else context.membership
    if destination is None:
        raise SdockerError(
            "-d needs the job's extern step, which this site's jobs don't have",
            "run it in the background with &, or ask the admins for PrologFlags=Contain",
        )
    if request.detach and not request.dry_run:
        extern.provide(place.job, destination)
    task = Task(context.peer.process, destination, place.step_cgroup, request)
    context.cleanup.callback(task.close)
    return task


def _join(context: Context, record: Record, task: Task, hard_limits: Sequence[int]) -> None:
    lifecycle = context.node.lifecycle
    is_member = record.keep == "files" and task.request.reuse != "guest"
    with lifecycle.lock(record.container):
        if (lifecycle.records.get(record.container) or record).state == "sealed":
            raise SdockerError(f"{record.name} is being saved", "try again when that step has ended")
        role = shim_protocol.MEMBER if is_member else shim_protocol.GUEST
        held = lifecycle.supervisor(record).hold_task(hard_limits, role)
    with task.adopt(record, *held) as monitor:
        context.connection.send(Started(record.id), [monitor.fileno()])


def _start(context: Context, plan: Plan, task: Task, offer: Handles, fds: Sequence[int]) -> Container:
    pool = context.node.pool
    task.attachments = handles.check(plan, offer, fds, context.config)
    container = context.cleanup.enter_context(pool.container_for(context.config, plan, task))
    with container.add_task(plan, task, pool.starts(context.peer.uid)) as monitor:
        context.connection.send(
            Started(container.record.id, pool.cpus_for(task), container.warnings), [monitor.fileno()]
        )
    return container


def _attend(context: Context, start: reuse.Start, task: Task, container: Container) -> None:
    pool = context.node.pool
    context.connection.socket.close()
    context.store.held.close()
    # Only now that the new container runs, so that a step that can't start loses nothing.
    with contextlib.suppress(SdockerError):
        for record in start.replaces:
            pool.lifecycle.forget(context.config, record.container)
    # A spare costs CPU time, so it waits for the command's end, unless the last one has paid off.
    if task is container.tasks[0] and (container.was_spare or task.has_ended(spares.SECONDS)):
        pool.spares.offer(context.config, start.plan, task, pool.starts(context.peer.uid))
    task.has_ended(within=None)


def run(context: Context, request: RunRequest) -> None:
    caller = context.caller()
    context.connection.quiet = request.quiet
    task = _task(context, request)
    decision = reuse.decide(context.job(), Planner(context.store, context.node.inventory, caller), request)
    context.connection.send(decision.description if isinstance(decision, reuse.Join) else decision.plan.describe())
    if request.dry_run:
        return
    with context.connection.handles() as (offer, fds):
        if isinstance(decision, reuse.Join):
            _join(context, decision.record, task, caller.hard_limits)
            return
        container = _start(context, decision.plan, task, offer, fds)
    _attend(context, decision, task, container)
