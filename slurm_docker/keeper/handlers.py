"""One handler for each of wire/operations.py's requests. Each returns the type that its request names."""

import contextlib
import math
import os
from collections.abc import Callable
from typing import Any

from ..common import forks, streams
from ..common.errors import SdockerError
from ..plan import accounts
from ..rootfs import changes
from ..slurm import controller
from ..slurm.jobs import has_other_tasks
from ..wire import operations as op
from ..wire import protocol, shim_protocol
from ..wire.values import Selection
from . import engines, pause, planning, processes
from .container import Container
from .context import Context
from .storage import Files


def _listed(context: Context, ended_too: bool) -> list[Container]:
    return [each for each in context.job.containers() if ended_too or each.state != "exited"]


def list_gpus(context: Context, request: op.ListGpus) -> Selection:
    context.facts.task = request.task
    return planning.task_gpus(context.facts, context.connection.caller(), request.task)


def locate_rank_zero(context: Context, _: op.LocateRankZero) -> str:
    allocation = context.connection.caller().allocation
    return controller.first_node(allocation.job, allocation.step, allocation.run)


def list_containers(context: Context, request: op.ListContainers) -> tuple[op.ContainerInfo, ...]:
    return tuple(each.info() for each in _listed(context, request.ended_too))


def inspect_container(context: Context, request: op.InspectContainer) -> op.ContainerInfo:
    return context.job.find(request.name).info()


def wait_container(context: Context, request: op.WaitContainer) -> int:
    container = context.job.find(request.name)
    context.job.ends_within(container, math.inf, context.connection.progress)
    return container.status


def kill_container(context: Context, request: op.KillContainer) -> None:
    context.job.signal(context.job.running(request.name), request.signal, context.connection.progress)


def stop_container(context: Context, request: op.StopContainer) -> None:
    context.job.stop(context.job.find(request.name), request.signal, request.seconds, context.connection.progress)


def remove_container(context: Context, request: op.RemoveContainer) -> None:
    context.job.remove(context.job.find(request.name), request.force, context.connection.progress)


def read_logs(context: Context, request: op.ReadLogs) -> None:
    container, connection = context.job.find(request.name), context.connection
    if container.log is None:
        hint = "start it with -d, or with --log-driver local"
        raise SdockerError(f"{container.name} keeps no log: its output went to its task", hint)
    for line in container.log.read(request, lambda wait: context.job.ends_within(container, wait, connection.progress)):
        connection.data(line.stamped() if request.timestamps else line.text, line.stream)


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


def open_files(context: Context, request: op.OpenFiles) -> None:
    """The client's own programs then read and write them. It gets its result early, and closes when it is done."""
    container, storage = context.job.find(request.name), context.job.storage
    if request.purpose == "save":
        _await_other_tasks(context, container)
    with context.job.holding(container, context.progress) as files, contextlib.ExitStack() as stack:
        root = container.root() if request.purpose == "copy" else None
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
    op.KillContainer: kill_container,
    op.StopContainer: stop_container,
    op.RemoveContainer: remove_container,
    op.ReadLogs: read_logs,
    op.ReadStats: read_stats,
    op.OpenFiles: open_files,
    op.ListChanges: list_changes,
    **engines.HANDLERS,
}
