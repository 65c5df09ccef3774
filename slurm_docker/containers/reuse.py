"""Plans a request that has a name: a new container, a task in a running one, or a new one with an ended one's files."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ..common.errors import SdockerError
from ..images import copies
from ..plan import joining
from ..plan.model import Plan
from ..wire.container_record import Record
from ..wire.run import Description, RunRequest
from ..wire.values import Image
from .job import Job
from .planning import Planner
from .pool import name_taken
from .states import LIVE


class Start(NamedTuple):
    plan: Plan
    # The ended containers that the new one takes the place of.
    replaces: Sequence[Record] = ()


class Join(NamedTuple):
    description: Description
    record: Record


def _join(planner: Planner, request: RunRequest, record: Record) -> Join:
    selection, running = planner.task_gpus(request.task), record.details().plan
    return Join(joining.make(request, planner.caller, selection, record.container, running, planner.config), record)


def _missing(job: Job, request: RunRequest, what: str) -> SdockerError:
    return SdockerError(
        f"job {job.number} has no {what} named {request.name[:200]} on {os.uname().nodename}",
        "a name lasts for one job on one node; give the image too, or keep the files with --container-save",
    )


def _kept_image(planner: Planner, request: RunRequest, ended: Sequence[Record]) -> Image:
    """With the files of the first container of the latest launch."""
    source = [each for each in ended if each is ended[0] or (each.launch and each.launch == ended[0].launch)][-1]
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
    return image if request.dry_run else copies.of_container(planner.store, source.container, source.job, image)


def _start_again(job: Job, planner: Planner, request: RunRequest, named: Sequence[Record]) -> Start:
    # Files that may still change can't be copied, so beside a running container we start from where that did.
    for record in named:
        if record.state in LIVE:
            return Start(planner.plan(request, record.details().plan.image))
    if ended := [record for record in named if record.keep == "files"]:
        return Start(planner.plan(request, _kept_image(planner, request, ended)), replaces=named)
    if not request.image:
        raise _missing(job, request, "container")
    return Start(planner.plan(request))


def _named(job: Job, request: RunRequest) -> list[Record]:
    """As in pyxis, JOB.STEP names a step's container."""
    by_step = request.reuse != "never"
    return job.containers(lambda r: r.name == request.name or (by_step and request.name == f"{r.job}.{r.step}"))


def _decide_by_name(job: Job, planner: Planner, request: RunRequest) -> Start | Join:
    named = _named(job, request)
    # The task's own launch may have started some already, for its other ranks.
    others = [record for record in named if record.launch != f"{planner.caller.allocation.step}:{request.task.launch}"]
    if others and request.reuse in ("never", "create"):
        raise name_taken(request.name, others[0].id)
    if request.reuse == "never":
        return Start(planner.plan(request))
    for record in reversed(others):
        if record.state in LIVE and request.reuse != "no_exec":
            return _join(planner, request, record)
    if request.reuse == "exec":
        raise _missing(job, request, "running container")
    return _start_again(job, planner, request, named)


def decide(job: Job, planner: Planner, request: RunRequest) -> Start | Join:
    if request.reuse == "guest":
        return _join(planner, request, job.running(request.name))
    return _decide_by_name(job, planner, request) if request.name else Start(planner.plan(request))
