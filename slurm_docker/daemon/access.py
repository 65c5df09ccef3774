"""The handlers that give a caller handles: on a container's files, on a range of ids, and for the job's own Docker."""

import contextlib
import os

from ..common import streams
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..containers import engines, files
from ..containers.planning import Planner
from ..images import copies
from ..plan import accounts, ids
from ..privileged import changes
from ..privileged.process import move_to_task
from ..rootfs import driver, ranges
from ..wire import operations as op
from ..wire import protocol
from ..wire.container_record import Record
from ..wire.helpers import MakeUserNamespace
from ..wire.run import RunRequest
from ..wire.values import Identity, IdMaps, Image
from .context import Context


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
        job.await_other_tasks(record, context.peer.process.pid)
        job.await_idle(record)
    directory, plan, is_copy = _changes_of(context, record), record.details().plan, request.purpose == "copy"
    # An archive of all its files has the image's own ids, though the container may have shown them as the caller's.
    acting = None if plan.account or request.purpose in ("copy", "commit") else root.images_user(plan.image)
    with contextlib.ExitStack() as stack:
        handle = _root_with_mounts(context, record, stack) if is_copy else None
        if handle is None:
            stack.enter_context(context.node.lifecycle.lock(directory))
            sibling = None if acting else files.sibling_of(record, job.records, stack)
            handle = stack.enter_context(root.tree(plan.image, acting or plan.account, directory, sibling))
        context.connection.send(protocol.Handle(), [handle])
        account = acting or (plan.account if plan.has_range and not is_copy else None) or accounts.ROOT
        # Without a namespace, a file that is closed to its owner stays so.
        with contextlib.suppress(SdockerError):
            _give_namespace(context, context.identity, root.maps(account))
    return True


def read_environment_file(context: Context, request: op.ReadEnvironmentFile) -> dict[str, str]:
    image = context.job().find(request.name).details().plan.image
    return context.root(context.caller()).facts(image).image.env


def list_changes(context: Context, request: op.ListChanges) -> None:
    for chunk in streams.gathered(changes.of_directory(_changes_of(context, context.job().find(request.name)))):
        context.connection.data(chunk)


def _give_namespace(context: Context, user: Identity, maps: IdMaps) -> None:
    with context.peer.process.slurms_user_namespace() as parent:
        job = MakeUserNamespace(user, maps, parent)
        fds = [*context.node.helpers.call(job, [parent], context.connection.progress).fds]
    context.cleanup.callback(protocol.close_all, fds)
    context.connection.send(protocol.Handle(), fds)


def open_range(context: Context, _: op.OpenRange) -> None:
    user = context.identity
    if (others := ranges.of_user(user, context.config.ranges)) is None:
        raise SdockerError(f"{user.name} has no range of ids on {os.uname().nodename}", "ask the admins for one")
    _give_namespace(context, user, ids.maps(0, 0, user, others))


def _engines_range(context: Context, user: Identity) -> ids.IdRange:
    if lacking := engines.lacking(context.config):
        raise engines.unavailable(*lacking)
    if (others := ranges.of_user(user, context.config.ranges)) is None:
        fix = f"add {user.name} to /etc/subuid and /etc/subgid, or set ranges.pool_start in the policy"
        raise engines.unavailable(f"{user.name} has no range of ids", fix)
    return others


def locate_engine(context: Context, _: op.LocateEngine) -> op.EnginePlaces:
    job, user = context.place.job, context.identity
    _engines_range(context, user)
    return engines.provide(context.config, job, user.uid, user.gid)


def host_engine(context: Context, _: op.HostEngine) -> None:
    user, process = context.caller().identity, context.peer.process
    maps = ids.with_own_numbers(ids.maps(0, 0, user, _engines_range(context, user)), user)
    _give_namespace(context, user, ids.with_groups(maps, user.groups))
    # Without that step, the engine ends with the one that started it.
    if lasting := context.lasting_cgroups():
        move_to_task(process, process, lasting)


def plan_engine_gpus(context: Context, request: op.PlanEngineGpus) -> op.EngineGpus:
    caller = context.caller()
    planner = Planner(context.store, context.root(caller), context.node.inventory, caller)
    selection = planner.task_gpus(request.task)
    if not selection.gpus or selection.gpus[0].vendor != "nvidia":
        return op.EngineGpus()
    planned, _ = planner.driver(RunRequest("", request.task, driver_capabilities=("all",)), Image("", ""), selection)
    own = {path for gpu in selection.gpus for path in (*gpu.files, *gpu.drm)}
    return op.EngineGpus(
        selection.gpus,
        tuple(path for path in planned.devices if path not in own),
        driver.setup(replace(planned, graphics=False), selection.gpus),
        context.node.inventory.get(context.config.gpus.nvml_timeout_seconds).cuda_version,
    )
