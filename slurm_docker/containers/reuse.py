"""Plans a request that has a name: a new container, a task in a running one, or a new one with an ended one's files."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ..common.errors import SdockerError
from ..images import copies
from ..plan import joining
from ..plan.model import Plan
from ..rootfs.root import Root
from ..runtime import sandbox
from ..wire.container_record import Record
from ..wire.run import Description, RunRequest
from ..wire.values import Account, Image
from .job import Job
from .planning import Planner
from .pool import name_taken
from .supervisor import Supervisor


class Start(NamedTuple):
    plan: Plan
    # The ended containers that the new one takes the place of.
    replaces: Sequence[Record] = ()
    # The changes that it goes on with.
    directory: str = ""
    # An ended container in which ids of the user's range have made changes that this one could not use.
    takes_over: Record | None = None


class Join(NamedTuple):
    description: Description
    record: Record


def _join(planner: Planner, root: Root, request: RunRequest, record: Record) -> Join:
    def look_up(user: str) -> Account:
        with Supervisor(record).mount_namespace() as namespace:
            if namespace is None:
                raise sandbox.lost()
            return root.account_in(namespace, user)

    running = joining.as_user(request, planner.caller, record.details().plan, look_up)
    selection = planner.task_gpus(request.task)
    return Join(joining.make(request, planner.caller, selection, record.container, running, planner.config), record)


def _missing(job: Job, request: RunRequest, what: str) -> SdockerError:
    return SdockerError(
        f"job {job.number} has no {what} named {request.name[:200]} on {os.uname().nodename}",
        "a name lasts for one job on one node; give the image too, or keep the files with --container-save",
    )


def _kept_image(planner: Planner, request: RunRequest, source: Record) -> Image:
    if source.state != "kept":
        raise SdockerError(
            f"the files of {source.name} were not kept: it was killed, or one of them was still open for writing",
            f"start afresh after `sdocker rm {source.name}`; Docker's storage must be overlayfs",
        )
    image = source.details().plan.image
    if request.image and request.image.split(":")[-1] not in image.name:
        planner.store.peer.progress(
            f"warning: {source.name} exists, so its files from {image.name} are used, and no other image"
        )
    if source.directory or request.dry_run:
        return image
    return copies.of_container(planner.store, source.container, source.job, image)


def _start_again(job: Job, planner: Planner, request: RunRequest, named: Sequence[Record]) -> Start:
    for record in named:
        if record.state == "running":
            return Start(planner.plan(request, record.details().plan.image), directory=record.directory)
    if ended := [record for record in named if record.keep == "files"]:
        # Under release 0.1 the containers of a launch had files of their own, and the first one's went on.
        source = [each for each in ended if each is ended[0] or (each.launch and each.launch == ended[0].launch)][-1]
        plan = planner.plan(request, _kept_image(planner, request, source))
        return Start(
            plan, named, source.directory, source if source.details().plan.has_range > plan.has_range else None
        )
    if not request.image:
        raise _missing(job, request, "container")
    return Start(planner.plan(request))


def _named(job: Job, request: RunRequest) -> list[Record]:
    """As in pyxis, JOB.STEP names a step's container."""
    by_step = request.reuse != "never"
    return job.containers(lambda r: r.name == request.name or (by_step and request.name == f"{r.job}.{r.step}"))


def _decide_by_name(job: Job, planner: Planner, root: Root, request: RunRequest) -> Start | Join:
    named = _named(job, request)
    # The task's own launch may have started some already, for its other ranks.
    others = [record for record in named if record.launch != f"{planner.caller.allocation.step}:{request.task.launch}"]
    if others and request.reuse in ("never", "create"):
        raise name_taken(request.name, others[0].id)
    if request.reuse == "never":
        return Start(planner.plan(request))
    for record in reversed(others):
        if record.state == "running" and request.reuse != "no_exec":
            return _join(planner, root, request, record)
    if request.reuse == "exec":
        raise _missing(job, request, "running container")
    return _start_again(job, planner, request, named)


def decide(job: Job, planner: Planner, root: Root, request: RunRequest) -> Start | Join:
    if request.reuse == "guest":
        return _join(planner, root, request, job.running(request.name))
    return _decide_by_name(job, planner, root, request) if request.name else Start(planner.plan(request))
