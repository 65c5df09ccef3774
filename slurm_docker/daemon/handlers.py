"""One handler for each of wire/operations.py's requests. Each returns the type that its request names."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator
from typing import Any

from ..common.errors import SdockerError
from ..containers import files, logs, planning, usage
from ..containers.states import WITH_FILES
from ..images import builds, copies, loads, pulls, sources
from ..plan import ids, references
from ..rootfs import ranges
from ..runtime import images
from ..wire import operations as op
from ..wire import protocol
from ..wire.container_record import Record
from ..wire.helpers import MakeUserNamespace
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


def _archive(context: Context, record: Record) -> Generator[bytes, None, None]:
    lifecycle, plan = context.node.lifecycle, record.details().plan
    with contextlib.ExitStack() as stack:
        if record.directory and record.state in WITH_FILES:
            directory = files.directory_of(record, context.config, context.engine)
            sibling = files.sibling_of(record, lifecycle.records, stack)
            yield from context.root(context.caller()).archive(plan, directory, sibling)
        elif not record.directory and (record.state == "kept" or lifecycle.supervisor(record).seal()):
            yield from stack.enter_context(copies.files_of_container(context.store, record.container, record.job))
        else:
            raise SdockerError(f"the files of {record.name} were not kept", "nothing was saved")


def export_container(context: Context, request: op.ExportContainer) -> None:
    job = context.job()
    job.await_idle(record := job.find(request.name))
    with contextlib.closing(_archive(context, record)) as archive:
        for chunk in archive:
            context.connection.data(chunk)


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


def inspect_image(context: Context, request: op.InspectImage) -> object:
    sources.import_if_file(context.store, request.name)
    return context.store.inspect(request.name)


def pull_image(context: Context, request: op.PullImage) -> op.Pulled:
    name, before = context.store.allowed(request.name), context.store.find(request.name)
    stored = pulls.pull(context.store, name, always=True).stored
    is_new = before is None or before.stored.image.id != stored.image.id
    return op.Pulled(name.digest or images.digest_among(stored.digests, name), is_new)


def tag_image(context: Context, request: op.TagImage) -> None:
    sources.import_if_file(context.store, request.source)
    context.store.tag(request.source, request.target)


def remove_image(context: Context, request: op.RemoveImage) -> tuple[str, ...]:
    return tuple(context.store.remove(request.name, request.force))


def load_image(context: Context, request: op.LoadImage) -> str:
    store = context.store
    names = [store.allowed(text) for text in request.names] or [references.parse(request.placeholder)]
    stored = loads.load(store, references.private_tag(store.uid, names[0]))
    for name in names[1:]:
        store.name(stored.image.id, name)
    return stored.image.id


def save_images(context: Context, request: op.SaveImages) -> None:
    store = context.store
    wanted = [store.take(functools.partial(store.get, text)) for text in dict.fromkeys(request.names)]
    for chunk in images.save(store.engine, [found.tag for found in wanted]):
        context.connection.data(chunk)


def build_image(context: Context, request: op.BuildImage) -> str:
    connection = context.connection
    return builds.build(context.store, request, context.caller().allocation, connection.data, connection.on_hangup)


def check_login(context: Context, request: op.CheckLogin) -> str:
    references.check_registry(request.login.registry, context.config)
    return images.check_login(context.engine, request.login)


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
    op.OpenRange: open_range,
    op.ListImages: list_images,
    op.InspectImage: inspect_image,
    op.PullImage: pull_image,
    op.TagImage: tag_image,
    op.RemoveImage: remove_image,
    op.LoadImage: load_image,
    op.SaveImages: save_images,
    op.BuildImage: build_image,
    op.CheckLogin: check_login,
}
