"""Plans a request that has a name: a new container, a task in a running one, or a new one with an ended one's files."""

import os
from typing import NamedTuple

from ..common.errors import SdockerError
from ..images import copies
from ..images.store import ImageStore
from ..plan import joining
from ..plan.container import Caller
from ..plan.model import Plan
from ..wire.run import RunRequest
from ..wire.values import Image
from . import planning, reaper
from .job import Job
from .pool import name_taken
from .records import Record


class Decision(NamedTuple):
    plan: Plan
    joins: Record | None = None
    # The ended containers that the new one takes the place of.
    replaces: tuple[Record, ...] = ()


def _join(store: ImageStore, caller: Caller, request: RunRequest, record: Record) -> Decision:
    selection = planning.task_gpus(store.config, caller, request.task, direct=False)
    plan = joining.make(request, caller, selection, record.container, record.details().plan, store.config)
    return Decision(plan, joins=record)


def _missing(job: Job, request: RunRequest, state: str) -> SdockerError:
    return SdockerError(
        f"job {job.number} has no {state}container named {request.name[:200]} on {os.uname().nodename}",
        "a name lasts for one job on one node; give the image too, or keep the files with --container-save",
    )


def decide(job: Job, store: ImageStore, caller: Caller, request: RunRequest) -> Decision:
    def new(image: Image | None = None) -> Plan:
        return planning.make_plan(store, caller, request, False, image)

    if request.reuse == "guest":
        return _join(store, caller, request, job.running(request.name))
    if not request.name:
        return Decision(new())
    # As in pyxis, JOB.STEP names a step's container.
    named = [r for r in job.containers() if request.name in (r.name, request.reuse != "never" and f"{r.job}.{r.step}")]
    siblings = [record for record in named if record.is_sibling(caller.allocation, request.task)]
    others = [record for record in named if record not in siblings]
    running = next((record for record in reversed(others) if not record.ended), None)
    if others and request.reuse in ("never", "create"):
        raise name_taken(request.name, others[0].id)
    if request.reuse == "never":
        return Decision(new())
    if running and request.reuse != "no_exec":
        return _join(store, caller, request, running)
    if request.reuse == "exec":
        raise _missing(job, request, "running ")
    # Files that may still change can't be copied, so beside a running container we start from where that did.
    for record in (record for record in (*siblings, *others) if not record.ended):
        return Decision(new(record.details().plan.image))
    kept = [record for record in named if record.is_reusable and record.stays_in_docker]
    if not kept and not request.image:
        raise _missing(job, request, "")
    if not kept:
        return Decision(new())
    # Of the latest launch's containers, the first.
    source = [r for r in kept if r is kept[0] or (r.launch and r.launch == kept[0].launch)][-1]
    if not source.is_sealed:
        raise SdockerError(
            f"the files of {source.name} were not kept: it was killed, or one of them was still open for writing",
            f"start afresh after `sdocker rm {source.name}`; Docker's storage must be overlayfs",
        )
    image = source.details().plan.image
    if request.image and request.image.split(":")[-1] not in image.name:
        store.peer.progress(
            f"warning: {source.name} exists, so its files from {image.name} are used, and no other image"
        )
    if not request.dry_run:
        image = copies.of_container(store, source.container, source.job, image)
    return Decision(new(image), replaces=tuple(named))


def retire(job: Job, decision: Decision) -> None:
    """Once the new container runs, so that a step that can't start loses nothing."""
    for record in decision.replaces:
        reaper.finish(job.config, record, grace=0, forget=True)
