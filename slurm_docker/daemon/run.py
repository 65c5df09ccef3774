"""The handler of `run` and `exec`. It stays with a task that it starts a container for, until that task has ended."""

import contextlib
from collections.abc import Sequence

from ..common.errors import SdockerError
from ..containers import files, handles, reuse
from ..containers.container import Task
from ..containers.planning import Planner
from ..rootfs.root import Root
from ..wire import shim_protocol
from ..wire.container_record import Record
from ..wire.run import Handles, RunRequest, Started
from .context import Context


def _task(context: Context, request: RunRequest) -> Task:
    destination = context.lasting_cgroups() if request.detach else context.membership
    if destination is None:
        raise SdockerError(
            "-d needs the job's extern step, which this site's jobs don't have",
            "run it in the background with &, or ask the admins for PrologFlags=Contain",
        )
    task = Task(context.peer.process, destination, context.place.step_cgroup, request)
    context.cleanup.callback(task.close)
    return task


def _join(context: Context, record: Record, task: Task, hard_limits: Sequence[int]) -> None:
    lifecycle = context.node.lifecycle
    is_member = record.keep == "files" and task.request.reuse != "guest"
    with lifecycle.lock(record.container):
        role = shim_protocol.MEMBER if is_member else shim_protocol.GUEST
        held = lifecycle.supervisor(record).hold_task(hard_limits, role)
    with task.adopt(record, *held) as monitor:
        context.connection.send(Started(record.id), [monitor.fileno()])


def _start(context: Context, root: Root, start: reuse.Start, task: Task, offer: Handles, fds: Sequence[int]) -> None:
    pool, attachments = context.node.pool, handles.check(start.plan, offer, fds, context.config)
    if start.takes_over:
        root.take_over(files.directory_of(start.takes_over, context.config, context.engine))
    container = context.cleanup.enter_context(
        pool.container_for(context.config, start.plan, task, handles.identities(attachments), start.directory)
    )
    with container.add_task(task, root, attachments, pool.starts(context.peer.uid)) as monitor:
        context.connection.send(
            Started(container.record.id, pool.cpus_for(task), container.warnings), [monitor.fileno()]
        )


def _attend(context: Context, start: reuse.Start, task: Task) -> None:
    context.connection.socket.close()
    context.store.held.close()
    # Only now that the new container runs, so that a step that can't start loses nothing.
    with contextlib.suppress(SdockerError):
        for record in start.replaces:
            context.node.lifecycle.forget(context.config, record.container)
    task.has_ended(within=None)


def run(context: Context, request: RunRequest) -> None:
    caller = context.caller()
    context.connection.quiet = request.quiet
    task, root = _task(context, request), context.root(caller, request.user)
    planner = Planner(context.store, root, context.node.inventory, caller)
    decision = reuse.decide(context.job(), planner, root, request)
    context.connection.send(decision.description if isinstance(decision, reuse.Join) else decision.plan.describe())
    if request.dry_run:
        return
    with context.connection.handles() as (offer, fds):
        if isinstance(decision, reuse.Join):
            _join(context, decision.record, task, caller.hard_limits)
            return
        _start(context, root, decision, task, offer, fds)
    _attend(context, decision, task)
