"""A task's start and end, as the keeper sees them. `run` has the whole of it."""

import contextlib
import functools
import os
import subprocess
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..common import forks, mountinfo
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import is_within
from ..launcher import PROGRAM
from ..plan import front_ends, join
from ..plan.container import Caller
from ..plan.model import Plan
from ..plan.mounts import HARMLESS_DEVICES
from ..rootfs import fitting
from ..rootfs.fitting import ImageFacts
from ..rootfs.lower import Lower
from ..wire import protocol, schema
from ..wire import shim_protocol as shim
from ..wire.driver import Attachment
from ..wire.run import Description, RunRequest, Source, Started
from ..wire.values import Account, Mount
from . import health, network_handlers, output, signals, volumes
from .container import Container, Task
from .context import Context
from .job import name_taken
from .planning import Planner

if TYPE_CHECKING:
    from .kept import Keeping


class Start(NamedTuple):
    plan: Plan
    # The ended containers whose files it goes on with.
    replaces: Sequence[Container] = ()
    # The container that it is the next start of.
    earlier: Container | None = None


class Join(NamedTuple):
    description: Description
    container: Container


def _account_in(context: Context, container: Container, user: str) -> Account:
    root = container.root()
    if root is None:
        raise SdockerError("the container ended before its command could start", "try again")

    def read() -> forks.Answer:
        forks.forbid_imports()
        os.fchdir(root)
        os.chroot(".")
        return forks.Answer(fitting.read_facts(user))

    try:
        facts = schema.load(ImageFacts, context.job.storage.namespaces.on_stage(read, root).result)
    finally:
        os.close(root)
    assert facts.account
    return facts.account


def _join(context: Context, planner: Planner, request: RunRequest, container: Container) -> Join:
    join.check_image(request, container.plan.image)
    running = join.as_user(
        request, planner.caller, container.plan.describe(), lambda user: _account_in(context, container, user)
    )
    selection = planner.task_gpus(request.task)
    return Join(join.make(request, planner.caller, selection, container.id, running, context.config), container)


def _missing(context: Context, request: RunRequest, what: str) -> SdockerError:
    return SdockerError(
        f"job {context.job.number} has no {what} named {request.name[:200]} on {os.uname().nodename}",
        "a name lasts for one job on one node; give the image too, or keep the files with --container-save",
    )


def _with_files_of(context: Context, planner: Planner, request: RunRequest, named: Sequence[Container]) -> Start:
    ended = [each for each in named if each.state == "exited"]
    # Another rank may have taken their place meanwhile.
    for container in (*named, *(each for each in context.job.containers() if each.name == request.name)):
        if container.files and container.is_kept:
            join.check_image(request, container.files.image)
            context.facts.use_parts(container.files.lower.parts)
            return Start(planner.plan(request, container.files.image), ended)
    if len(ended) < len(named):
        raise name_taken(named[0])
    if not request.image:
        raise _missing(context, request, "container")
    return Start(planner.plan(request))


def _start_again(context: Context, planner: Planner, request: RunRequest) -> Start:
    earlier = context.job.find(request.name)
    files = context.job.files_of(earlier)
    context.facts.use_parts(files.lower.parts)
    return Start(planner.plan(replace(request, name=earlier.record.settings.request.name), files.image), (), earlier)


def _decide(context: Context, caller: Caller, request: RunRequest) -> Start | Join:
    """Plans a new container, a task in a running one, or a new one with an ended one's files."""
    planner = Planner(context.config, caller, context.facts)
    if request.reuse == "guest":
        return _join(context, planner, request, context.job.running(request.name))
    if request.reuse == "start":
        return _start_again(context, planner, request)
    if not request.name:
        return Start(planner.plan(request))
    return _decide_by_name(context, planner, request)


def _decide_by_name(context: Context, planner: Planner, request: RunRequest) -> Start | Join:
    # As in pyxis, JOB.STEP names a step's container.
    step = request.name.removeprefix(f"{context.job.number}.") if request.reuse != "never" else request.name
    named = [
        each
        for each in context.job.containers()
        if each.name == request.name or (step != request.name and step == each.first.place.step)
    ]
    # The task's own launch may have started some already, for its other ranks.
    others = [each for each in named if each.first.launch != (planner.caller.allocation.step, request.task.launch)]
    if others and request.reuse in ("never", "create"):
        raise name_taken(others[0])
    if request.reuse == "never":
        return Start(planner.plan(request))
    for container in reversed(others):
        if container.state == "running" and request.reuse != "no_exec":
            return _join(context, planner, request, container)
    if request.reuse == "exec":
        raise _missing(context, request, "running container")
    return _with_files_of(context, planner, request, named)


def _attachments(plan: Plan, binds: dict[str, Source]) -> list[Attachment]:
    # As in Docker, an image's volumes exist, and stay writable when the rest is not.
    kind: Literal["scratch", "directory"] = "scratch" if plan.read_only else "directory"
    attachments = [Attachment(Mount(kind, path)) for path in volumes.uncovered(plan)]
    # Below these, what is mounted later has to show inside, or a path that is not yet triggered would fail there.
    automounts = [entry.point for entry in mountinfo.read(kind="autofs")]
    for mount in plan.mounts:
        if mount.kind == "volume":
            attachments.append(Attachment(replace(mount, kind="bind")))
        elif mount.kind != "bind":
            attachments.append(Attachment(mount))
        elif source := binds.get(mount.target):
            if mount.image_path and not (os.path.exists(source.path) and os.stat(source.path).st_ino == source.inode):
                raise SdockerError(f"only this step can see {mount.source}", "put it where all of the job can")
            is_wanted = mount.follows_host or any(is_within(point, source.path) for point in automounts)
            # A mount that arrives later keeps its own flags, so it would be writable below a read-only one.
            follows = is_wanted and not mount.read_only
            real = replace(mount, source=source.path, follows_host=follows)
            attachments.append(Attachment(real, source.is_file, source.path in HARMLESS_DEVICES))
    return attachments


def _build_once(context: Context, container: Container, lower: Lower, mounts: int | None) -> None:
    """With its lock held. The first of its tasks builds it. If that one has gone meanwhile, the next does."""
    storage = context.job.storage
    files = container.files
    if container.failure:
        raise SdockerError(container.failure.message, container.failure.hint)
    if container.state != "starting" or files is None:
        return
    try:
        if context.is_sites:
            storage.require_space(context.config)
        with network_handlers.joining(context, container), files.lock:
            storage.use(files, container, lower, context.progress)
            volumes.take(storage, container, context.connection.progress)
            container.build(storage, container.attachments, mounts, context.connection.progress)
    except protocol.Hangup:
        raise
    except SdockerError as error:
        container.failure = error
        raise
    context.job.open(container)
    context.job.hold_to_limits(container, context.config)
    health.watch(context.job, container)


def _cpus(context: Context, container: Container, task: Task) -> tuple[int, ...]:
    """A task that joins is held to the container's --cpus too, on the same CPUs if its own step has those."""
    count = container.first.request.cpus
    if not count:
        return ()
    allowed = os.sched_getaffinity(context.connection.pid)
    same = allowed & {*container.first.cpus} if task.role != "main" else set()
    return context.job.free_cpus(same or allowed, count)


def _hand_over(context: Context, container: Container, task: Task, seen_as: Description) -> None:
    """With its lock held. The client starts the monitor, unless the command is to outlive the client's step."""
    task.cpus = _cpus(context, container, task)
    is_main = task.role == "main"
    started = Started(
        container.id, task.cpus, container.built.warnings if is_main else (), {} if is_main else container.variables
    )
    monitor, line = container.admit(context.job.storage, task, seen_as)
    with monitor, line:
        if not task.request.detach:
            context.connection.started(started, [monitor.fileno(), line.fileno()])
            return
        process = subprocess.Popen([PROGRAM, "enter", str(line.fileno())], pass_fds=[line.fileno()], env={})
        # The container's first process can't end while one of its own has not been collected.
        threading.Thread(target=process.wait, daemon=True).start()
        context.connection.started(started, [monitor.fileno()])


def _stop_with_job(context: Context, container: Container) -> None:
    stop = functools.partial(signals.stop_within, context.job, container)
    context.cleanup.callback(context.job.services.discard, stop)
    if warning := context.job.services.add(stop):
        context.connection.warn(warning)


def _release(container: Container, task: Task) -> None:
    text = "".join(f"sdocker: {line}\n" for notice in task.notices for line in notice.splitlines())
    if task.request.detach and container.log:
        container.log.append(2, os.fsencode(text).splitlines(keepends=True))
    with contextlib.suppress(OSError), open(shim.as_file(os.fsencode(text)), "rb") as file:
        if task.line:
            shim.say(task.line, shim.RELEASED, container.has_unsaved_output, file.fileno())


def _finish(context: Context, container: Container, task: Task) -> None:
    job = context.job
    try:
        has_ended = job.leave(container, task)
        if task.request.saves and task.request.reuse == "never" and task.request.task.rank in ("", "0"):
            job.forget([each for each in job.containers() if each.files is container.files and each.state == "exited"])
    finally:
        # The client waits for this with all signals blocked.
        _release(container, task)
        if task.line:
            context.close_when_done(task.line)
    if has_ended:
        job.audit.send()
        job.tidy(context.config, container)


def _create(context: Context, container: Container, task: Task) -> None:
    try:
        volumes.take_for_later(context.job, container, context.connection.progress)
    except SdockerError as error:
        container.failure = error
        _finish(context, container, task)
        raise
    context.job.hold(container)
    context.connection.started(Started(container.id))


def _keeping(context: Context, request: RunRequest) -> "Keeping | None":
    if not request.kept:
        return None
    # Only a job that has a kept container pays for loading this.
    from .kept import Keeping

    return Keeping(context, request)


def run(context: Context, request: RunRequest) -> None:
    connection = context.connection
    job = context.job
    context.is_quiet = request.quiet
    context.facts.task = request.task
    if request.reuse != "guest":
        request = front_ends.with_defaults(request)
        network_handlers.check(context, request)
    request = volumes.resolved(job, request)
    keeping = _keeping(context, request)
    decision = _decide(context, connection.caller(), request)
    if isinstance(decision, Start) and (more := volumes.of_image(job.storage, request, decision.plan)):
        request = replace(request, mounts=(*request.mounts, *more))
        decision = Start(Planner(context.config, connection.caller(), context.facts).plan(request, decision.plan.image))
    seen_as = decision.description if isinstance(decision, Join) else decision.plan.describe()
    if request.dry_run:
        connection.send(seen_as)
        return
    sources, mounts = connection.sources(seen_as, job.storage.namespaces.users)
    context.cleanup.callback(protocol.close_all, mounts)
    if isinstance(decision, Join):
        container = decision.container
        task = Task(request, connection.place, "member" if container.is_kept and request.reuse != "guest" else "guest")
        job.join(container, task)
    else:
        lower = context.facts.lower(decision.plan.image, decision.plan.ids)
        task = Task(request, connection.place, "main")
        attachments = _attachments(decision.plan, sources.binds)
        container = job.place(context.config, decision.plan, task, lower, sources, decision.earlier)
        container.attachments = container.attachments or attachments
    if request.only_creates:
        _create(context, container, task)
        return
    try:
        if request.detach and task.role == "main" and not keeping:
            _stop_with_job(context, container)
        with container.lock:
            if isinstance(decision, Start):
                _build_once(context, container, lower, mounts[0] if mounts else None)
            if keeping:
                keeping.begin(container)
            _hand_over(context, container, task, seen_as)
        protocol.close_all(mounts)
        connection.socket.close()
        # Only now that the new container runs, so that a step that can't start loses nothing.
        job.forget(decision.replaces if isinstance(decision, Start) else ())
        if task.place.step == "batch" and task.role == "main" and not request.detach:
            output.follow(container, job.storage.namespaces, is_ending=False)
        task.listen(lambda: output.follow(container, job.storage.namespaces, is_ending=True))
    finally:
        _finish(context, container, task)
