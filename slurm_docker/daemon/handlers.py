"""One handler for each of wire/operations.py's requests. Each returns the type that its request names."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from ..common import streams
from ..common.errors import SdockerError
from ..containers import files, logs, planning, usage
from ..images import builds, copies, sources
from ..plan import accounts, ids
from ..privileged import changes
from ..rootfs import ranges
from ..runtime import images
from ..wire import operations as op
from ..wire import protocol
from ..wire.container_record import Record
from ..wire.helpers import MakeUserNamespace
from ..wire.store import Places
from ..wire.values import Finding, Selection
from . import callers, health
from .context import Context


def _info(record: Record) -> op.ContainerInfo:
    details, running = record.details(), record.state == "running"
    return op.ContainerInfo(
        id=record.id,
        name=record.name,
        running=running,
        status=record.status,
        pid=record.shim_pid if running else 0,
        started=record.started,
        ended=record.ended,
        metadata=details.metadata,
        plan=details.plan,
    )


def _listed(context: Context, ended_too: bool) -> list[Record]:
    return [record for record in context.job().containers() if ended_too or record.state == "running"]


def list_gpus(context: Context, request: op.ListGpus) -> Selection:
    return planning.task_gpus(context.config, context.node.inventory, context.caller(), request.task, direct=False)


def check_health(context: Context, _: op.CheckHealth) -> tuple[Finding, ...]:
    # Anyone may ask, and each answer costs root some work.
    with context.node.health_lock:
        return tuple(health.check(context.config, context.node.inventory, sees_all_gpus=True, direct=False))


def read_version(context: Context, _: op.ReadVersion) -> op.DockerVersion:
    info = context.engine.info()
    return op.DockerVersion(info["ServerVersion"], context.engine.api_version(), info["Driver"])


def list_containers(context: Context, request: op.ListContainers) -> tuple[op.ContainerInfo, ...]:
    return tuple(map(_info, _listed(context, request.ended_too)))


def inspect_container(context: Context, request: op.InspectContainer) -> op.ContainerInfo:
    return _info(context.job().find(request.name))


def wait_container(context: Context, request: op.WaitContainer) -> int:
    job = context.job()
    return job.wait(job.find(request.name))


def kill_container(context: Context, request: op.KillContainer) -> None:
    job = context.job()
    job.signal(job.running(request.name), request.signal)


def stop_container(context: Context, request: op.StopContainer) -> None:
    job = context.job()
    job.stop(job.find(request.name), request.signal, request.seconds)


def remove_container(context: Context, request: op.RemoveContainer) -> None:
    job = context.job()
    job.remove(job.find(request.name), request.force)


def read_logs(context: Context, request: op.ReadLogs) -> None:
    record, connection = context.job().find(request.name), context.connection
    if record.details().plan.log_driver == "none":
        raise SdockerError(
            f"{record.name} keeps no log: its output went to its task", "start it with -d, or with --log-driver local"
        )
    supervisor = context.node.lifecycle.supervisor(record)
    for stream, data in logs.read(context.engine, supervisor, request, connection.on_hangup, connection.progress):
        connection.data(data, stream)


def read_stats(context: Context, request: op.ReadStats) -> tuple[op.Usage, ...]:
    wanted = context.job().find_all(request.names) if request.names else _listed(context, request.ended_too)
    return tuple(op.Usage(_info(record), *usage.measure(record)) for record in wanted)


def export_container(context: Context, request: op.ExportContainer) -> None:
    job = context.job()
    job.await_idle(record := job.find(request.name))
    if record.directory or not (record.state == "kept" or job.lifecycle.supervisor(record).seal()):
        raise SdockerError(f"the files of {record.name} were not kept", "nothing was saved")
    with copies.files_of_container(context.store, record.container, record.job) as archive:
        for chunk in archive:
            context.connection.data(chunk)


def _changes_of(context: Context, record: Record) -> str:
    if not record.directory:
        raise SdockerError(f"{record.name} was started by release 0.1 of sdocker", "start it again")
    if not os.path.isdir(directory := files.directory_of(record, context.config, context.engine)):
        hint = f"give it a --name: of a job's unnamed containers, only the last {files.UNNAMED_KEPT} keep theirs"
        raise SdockerError(f"the files of {record.name} have been removed", hint)
    return directory


def _root_with_mounts(context: Context, record: Record, stack: contextlib.ExitStack) -> int | None:
    with context.node.lifecycle.supervisor(record).process() as shim, contextlib.suppress(OSError):
        if shim and record.state == "running":
            stack.callback(os.close, handle := os.open(f"/proc/{shim.pid}/root", os.O_PATH))
            shim.confirm()
            return handle
    return None


def open_files(context: Context, request: op.OpenFiles) -> bool:
    """The user's own programs then read and write them, with no more rights than the container has."""
    job, root = context.job(), context.root(context.caller())
    record = job.find(request.name)
    if request.purpose == "save" and not record.directory:
        return False
    if request.purpose == "save":
        job.await_idle(record)
    directory, plan, is_copy = _changes_of(context, record), record.details().plan, request.purpose == "copy"
    # An archive of all its files has the image's own ids, though the container may have shown them as the caller's.
    acting = None if plan.account or request.purpose in ("copy", "commit") else root.images_user(plan.image)
    with contextlib.ExitStack() as stack:
        handle = _root_with_mounts(context, record, stack) if is_copy else None
        if handle is None:
            sibling = None if acting else files.sibling_of(record, job.records, stack)
            handle = stack.enter_context(root.tree(plan.image, acting or plan.account, directory, sibling))
        context.connection.send(protocol.Handle(), [handle])
        account = acting or (plan.account if plan.has_range and not is_copy else None) or accounts.ROOT
        # Without a namespace, a file that is closed to its owner stays so.
        with contextlib.suppress(SdockerError), root.user_namespace(root.maps(account)) as users:
            context.connection.send(protocol.Handle(), [*filter(None, [users])])
    return True


def list_changes(context: Context, request: op.ListChanges) -> None:
    for chunk in streams.gathered(changes.of_directory(_changes_of(context, context.job().find(request.name)))):
        context.connection.data(chunk)


def read_places(context: Context, _: op.ReadPlaces) -> Places:
    return context.places()


def locate_image(context: Context, request: op.LocateImage) -> op.NodeImage:
    found = context.store.get(request.name)
    return op.NodeImage(found.image.id, found.is_own)


def open_range(context: Context, _: op.OpenRange) -> None:
    user = callers.identity(context.peer)
    if (others := ranges.of_user(user, context.config.ranges)) is None:
        raise SdockerError(f"{user.name} has no range of ids on {os.uname().nodename}", "ask the admins for one")
    job = MakeUserNamespace(user, ids.maps(0, 0, user, others))
    fds = [*context.node.helpers.call(job, (), context.connection.progress).fds]
    context.cleanup.callback(protocol.close_all, fds)
    context.connection.send(protocol.Handle(), fds)


def list_images(context: Context, _: op.ListImages) -> tuple[op.ImageInfo, ...]:
    return context.store.listing()


def inspect_image(context: Context, request: op.InspectImage) -> dict[str, object]:
    return context.store.inspect(request.name)


def read_history(context: Context, request: op.ReadHistory) -> tuple[dict[str, object], ...]:
    return images.history(context.engine, context.store.get(request.name).image.id)


def pull_image(context: Context, request: op.PullImage) -> op.Pulled:
    finder, name = sources.Finder(context.store), context.store.allowed(request.name)
    # Not held, as the pull may need its room.
    before = finder.in_stores(str(name)) or context.store.find(request.name)
    found = finder.pulled(name, "always")
    return op.Pulled(found.digest, not (before and before.image and found.image and before.image.id == found.image.id))


def remove_image(context: Context, request: op.RemoveImage) -> tuple[str, ...]:
    return tuple(context.store.remove(request.name, request.force))


def save_images(context: Context, request: op.SaveImages) -> None:
    store = context.store
    wanted = [store.take(functools.partial(store.get, text)) for text in dict.fromkeys(request.names)]
    for chunk in images.save(store.engine, [found.tag for found in wanted]):
        context.connection.data(chunk)


def build_image(context: Context, request: op.BuildImage) -> str:
    connection = context.connection
    return builds.build(context.store, request, context.caller().allocation, connection.data, connection.on_hangup)


HANDLERS: dict[type, Callable[[Context, Any], object]] = {
    op.ListGpus: list_gpus,
    op.CheckHealth: check_health,
    op.ReadVersion: read_version,
    op.ListContainers: list_containers,
    op.InspectContainer: inspect_container,
    op.WaitContainer: wait_container,
    op.KillContainer: kill_container,
    op.StopContainer: stop_container,
    op.RemoveContainer: remove_container,
    op.ReadLogs: read_logs,
    op.ReadStats: read_stats,
    op.ExportContainer: export_container,
    op.OpenFiles: open_files,
    op.ListChanges: list_changes,
    op.OpenRange: open_range,
    op.ReadPlaces: read_places,
    op.ListImages: list_images,
    op.InspectImage: inspect_image,
    op.ReadHistory: read_history,
    op.PullImage: pull_image,
    op.LocateImage: locate_image,
    op.RemoveImage: remove_image,
    op.SaveImages: save_images,
    op.BuildImage: build_image,
}
