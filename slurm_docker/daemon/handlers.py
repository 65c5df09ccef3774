"""One handler for each of wire/operations.py's requests. Each returns the type that its request names."""

import functools
from collections.abc import Callable
from typing import Any

from ..common.errors import SdockerError
from ..containers import logs, planning, usage
from ..images import builds, sources
from ..runtime import images
from ..slurm import controller
from ..wire import operations as op
from ..wire.container_record import Record
from ..wire.store import Places
from ..wire.values import Finding, Selection
from . import access, health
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


def locate_rank_zero(context: Context, _: op.LocateRankZero) -> str:
    allocation = context.caller().allocation
    return controller.first_node(allocation.job, allocation.step, allocation.run)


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


def read_places(context: Context, _: op.ReadPlaces) -> Places:
    return context.places()


def locate_image(context: Context, request: op.LocateImage) -> op.NodeImage:
    found = context.store.get(request.name)
    return op.NodeImage(found.image.id, found.is_own)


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
    op.LocateRankZero: locate_rank_zero,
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
    op.ExportContainer: access.export_container,
    op.OpenFiles: access.open_files,
    op.ReadEnvironmentFile: access.read_environment_file,
    op.ListChanges: access.list_changes,
    op.OpenRange: access.open_range,
    op.LocateEngine: access.locate_engine,
    op.HostEngine: access.host_engine,
    op.PlanEngineGpus: access.plan_engine_gpus,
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
