"""One handler for each of wire/operations.py's requests. Each returns the type that its request names."""

import contextlib
import math
import os
import queue
from collections.abc import Callable
from typing import Any

from ..common import forks, streams
from ..common.errors import Conflict, SdockerError
from ..common.frozen import replace
from ..plan import accounts
from ..plan.model import Driver
from ..rootfs import changes
from ..slurm import controller
from ..slurm.jobs import has_other_tasks
from ..wire import operations as op
from ..wire import protocol, schema, shim_protocol
from ..wire.run import Sources
from ..wire.values import Selection
from . import api, engines, network_handlers, pause, planning, processes, signals
from .container import Container
from .context import Context
from .logs import Log
from .storage import Files


def _listed(context: Context, ended_too: bool) -> list[Container]:
    return [each for each in context.job.containers() if ended_too or not each.is_idle]


def _log_of(container: Container) -> Log:
    if container.log is None:
        hint = "start it with -d, or with --log-driver local"
        raise SdockerError(f"{container.name} keeps no log: its output went to its task", hint)
    return container.log


def list_gpus(context: Context, request: op.ListGpus) -> Selection:
    context.facts.task = request.task
    return planning.task_gpus(context.facts, context.connection.caller(), request.task)


def locate_rank_zero(context: Context, _: op.LocateRankZero) -> str:
    allocation = context.connection.caller().allocation
    return controller.first_node(allocation.job, allocation.step, allocation.run)


def list_containers(context: Context, request: op.ListContainers) -> tuple[op.ContainerInfo, ...]:
    return tuple(each.info() for each in _listed(context, request.ended_too))


def inspect_container(context: Context, request: op.InspectContainer) -> op.ContainerInfo:
    container = context.job.find(request.name)
    return replace(container.info(), settings=container.record.settings)


def wait_container(context: Context, request: op.WaitContainer) -> int:
    container = context.job.find(request.name)
    record = container.record
    exits = container.record.exits
    context.connection.data(b" ", 0)
    if request.until == "not-running":
        context.job.ends_within(container, math.inf, context.connection.progress)
        return container.status

    def is_over() -> bool:
        return record.is_removed or (request.until == "next-exit" and record.exits > exits)

    context.job.wait_until(is_over, context.connection.progress)
    return record.status


def attach_container(context: Context, request: op.AttachContainer) -> int:
    container = context.job.find(request.name)
    connection = context.connection
    log = _log_of(container)
    record = container.record
    process = container.process
    with log.listening() as listener:
        # One that is ending has left no output to wait for.
        exits = record.exits
        is_ending = record.latest.state == "ending"
        if request.stdin and process.open_stdin:
            fds = log.stdin(is_last_writer=process.stdin_once and not process.tty)
            context.cleanup.callback(protocol.close_all, fds)
            connection.send(protocol.Handle(), fds)
            protocol.close_all(fds)
        connection.data(b" ", 0)
        while True:
            try:
                chunk = listener.chunks.get(timeout=0.5)
            except queue.Empty:
                connection.progress()
                if not (is_ending or record.is_removed or record.exits > exits):
                    continue
                chunk = None
            if chunk is None:
                break
            connection.data(chunk[1], chunk[0])
    context.job.wait_until(lambda: record.exits > exits or record.is_removed, connection.progress)
    return record.status


def resize_terminal(context: Context, request: op.ResizeTerminal) -> None:
    if not (0 <= request.rows < 2**15 and 0 <= request.columns < 2**15):
        raise SdockerError(f"no terminal has {request.rows} rows and {request.columns} columns", "give fewer")
    context.job.running(request.name).resize(request.rows, request.columns)


def pause_container(context: Context, request: op.PauseContainer) -> None:
    container = context.job.running(request.name)
    if request.paused:
        signals.suspend(context.job, container)
    elif not signals.resume(context.job, container):
        raise Conflict(f"container {request.name} is not paused", "there is nothing to do")


def rename_container(context: Context, request: op.RenameContainer) -> None:
    context.job.rename(context.job.find(request.name), request.new_name.removeprefix("/"))


def list_processes(context: Context, request: op.ListProcesses) -> tuple[int, ...]:
    return tuple(processes.oldest_first(context.job.running(request.name).commands_pids()))


def kill_container(context: Context, request: op.KillContainer) -> None:
    signals.send(context.job, context.job.running(request.name), request.signal, context.connection.progress)


def stop_container(context: Context, request: op.StopContainer) -> None:
    container = context.job.find(request.name)
    container.record.is_restarting |= request.restarts
    signals.stop(context.job, container, request.signal, request.seconds, context.connection.progress)
    # A detached one has no task that could fail for this.
    if container.first.request.kept and container.has_unsaved_output:
        raise SdockerError(
            f"{container.name} has stopped, but its changes are not saved",
            f"`sdocker logs {container.name}` says why; sdocker keeps trying until this job ends",
        )


def remove_container(context: Context, request: op.RemoveContainer) -> None:
    signals.remove(context.job, context.job.find(request.name), request.force, context.connection.progress)


def read_logs(context: Context, request: op.ReadLogs) -> None:
    container = context.job.find(request.name)
    connection = context.connection
    log = _log_of(container)
    if container.plan.log_driver == "none":
        raise SdockerError(f"{container.name} keeps no log", "start it without --log-driver none")
    for line in log.read(request, lambda wait: context.job.ends_within(container, wait, connection.progress)):
        connection.data(line.stamped() if request.timestamps else line.text, line.stream)


def read_events(context: Context, request: op.ReadEvents) -> None:
    for event in context.job.events.follow(request, context.connection.progress):
        context.connection.data(schema.encode(event))


def read_stats(context: Context, request: op.ReadStats) -> tuple[op.Usage, ...]:
    wanted = dict.fromkeys(map(context.job.find, request.names)) or _listed(context, request.ended_too)
    return tuple(op.Usage(each.info(), *processes.usage(each.monitors())) for each in wanted)


def _await_other_tasks(context: Context, container: Container) -> None:
    """For a save. Some of the step's tasks on this node may not even have reached their container yet."""

    def is_idle() -> bool:
        same = (each for each in context.job.containers() if each.first.place == container.first.place)
        is_running = any(each.monitors() for each in same if each.files is container.files)
        return not is_running and not has_other_tasks(container.first.place.step_cgroup, context.connection.pid)

    context.job.wait_until(is_idle, context.connection.progress)


def _acting_user(container: Container, files: Files) -> tuple[int, int] | None:
    if files.lower.view:
        return None
    account = container.plan.account or accounts.ROOT
    if container.plan.account is None and files.image.user:
        with contextlib.suppress(SdockerError):
            account = files.lower.facts(files.image.user).account or account
    return account.uid, account.gid


def _root_with_mounts(context: Context, container: Container, files: Files, stack: contextlib.ExitStack) -> int | None:
    """What is copied below a mount's target belongs in its source, even while nothing runs. So it is built for this."""
    if (root := container.root()) is not None:
        return root
    binds = [each for each in container.attachments if each.mount.kind == "bind" and each.mount.origin != "launcher"]
    if not (present := [each for each in binds if os.path.exists(each.mount.source)]):
        return None
    bare = replace(container.plan, network="none", gpus=(), devices=(), driver=Driver())
    stand_in = Container(replace(bare, read_only=False), container.first, files, Sources({}, {}))
    stack.callback(stand_in.close, shares_files=True)
    with files.lock:
        stand_in.build(context.job.storage, present, None, context.connection.progress)
    return stand_in.root()


def open_files(context: Context, request: op.OpenFiles) -> None:
    """The client's own programs then read and write them. It gets its result early, and closes when it is done."""
    container = context.job.find(request.name)
    storage = context.job.storage
    if request.purpose == "save":
        _await_other_tasks(context, container)
    with context.job.holding(container, context.progress) as files, contextlib.ExitStack() as stack:
        root = _root_with_mounts(context, container, files, stack) if request.purpose == "copy" else None
        if root is None:
            with files.lock:
                root = storage.root(files)
        stack.callback(os.close, root)
        if request.pauses:
            stack.enter_context(files.pause_lock)
            stack.enter_context(pause.paused(root))
        maps = files.lower.view
        # What `cp` writes must be the caller's, so for that the caller has to be root.
        if maps is None or (request.purpose == "copy" and (0, os.getuid(), 1) not in maps.users):
            maps = storage.namespaces.maps(0, 0)
        users = storage.namespaces.inner(maps)
        stack.callback(os.close, image := files.lower.root())
        environment = files.lower.facts().image.env if request.purpose == "save" else {}
        context.connection.send(protocol.Handle(), [root, image, users, *files.lower.parts])
        context.connection.send(
            protocol.Done(op.OpenedFiles(files.traces, files.modes, _acting_user(container, files), environment))
        )
        context.connection.has_closed(within=None)
    raise protocol.Hangup("the client is done")


def list_changes(context: Context, request: op.ListChanges) -> None:
    with context.job.holding(context.job.find(request.name), context.progress) as files:

        def listing() -> forks.Answer:
            with forks.doing("list the container's changes", "does it have directories nested thousands deep?"):
                entries = [kind + path + b"\0" for kind, path in changes.of_directory(f"{files.directory}/upper")]
            return forks.Answer(fds=[shim_protocol.as_file(b"".join(entries))])

        with open(context.job.storage.namespaces.on_stage(listing).fds[0], "rb") as file:
            file.seek(0)
            for chunk in streams.chunks_of(file):
                context.connection.data(chunk)


HANDLERS: dict[type, Callable[[Context, Any], object]] = {
    op.ListGpus: list_gpus,
    op.LocateRankZero: locate_rank_zero,
    op.ListContainers: list_containers,
    op.InspectContainer: inspect_container,
    op.WaitContainer: wait_container,
    op.AttachContainer: attach_container,
    op.ResizeTerminal: resize_terminal,
    op.PauseContainer: pause_container,
    op.RenameContainer: rename_container,
    op.ListProcesses: list_processes,
    op.KillContainer: kill_container,
    op.StopContainer: stop_container,
    op.RemoveContainer: remove_container,
    op.ReadLogs: read_logs,
    op.ReadEvents: read_events,
    op.ReadStats: read_stats,
    op.OpenFiles: open_files,
    op.ListChanges: list_changes,
    op.StartApi: api.start,
    **engines.HANDLERS,
    **network_handlers.HANDLERS,
}
