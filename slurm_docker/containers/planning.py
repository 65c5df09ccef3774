"""Gathers the node's facts for the planner. Both modes plan through here."""

import contextlib
import functools

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import parse_ranges
from ..devices import driver, inventory
from ..images import copies, sources
from ..images.store import ImageStore
from ..plan import container, gpus
from ..plan import devices as choosing
from ..plan.container import Caller
from ..plan.model import Driver, Plan
from ..slurm import conf, controller, gres
from ..wire.config import Config
from ..wire.run import RunRequest, TaskView
from ..wire.values import Gpu, Image, Selection
from . import devices

JOBS = "/run/sdocker/jobs"
INVENTORY = inventory.Cache()


def _recorded_indices(job: int) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError, ValueError), open(f"{JOBS}/{job}") as file:
        record = dict(line.split("=", 1) for line in file.read().splitlines())
        if record.get("version") == "1" and "gpus" in record:
            return parse_ranges(record["gpus"])
    return None


def task_gpus(config: Config, caller: Caller, task: TaskView, direct: bool) -> Selection:
    job, step = caller.allocation.job, caller.allocation.step
    recorded = _recorded_indices(job)
    # A task's claim of a device filter lifts the job's bound, so it is believed only where Slurm has one.
    if task.filtered and not direct and conf.directory() and not conf.is_on("cgroup.conf", "ConstrainDevices"):
        task = replace(task, filtered=False)

    def node_gpus() -> tuple[Gpu, ...]:
        found = INVENTORY.get(config.gpus.nvml_timeout_seconds).gpus
        return (
            gres.numbered_among_hidden(found, step, task.variables)
            if direct and task.filtered
            else gres.numbered(found)
        )

    def job_indices() -> tuple[int, ...]:
        if recorded is None:
            return controller.gpu_indices(job, conf.node_name())
        # Of a job with GPUs of several types, Slurm tells the prolog only one type's.
        if recorded and len(gres.type_order(conf.node_name())) > 1:
            return tuple({*recorded, *devices.shares(caller.allocation).get("gpu", controller.Share()).indices})
        return recorded

    selection = gpus.of_task(task, step, node_gpus, job_indices)
    if recorded is not None and len(selection.gpus) > len(recorded) and len(selection.gpus) > len(job_indices()):
        raise SdockerError(
            f"this task can open {len(selection.gpus)} GPUs, but job {job} has {len(recorded)} here",
            "tell the admins; gres.conf may leave some out",
        )
    return selection


def _driver(store: ImageStore, selection: Selection, drawing: bool) -> Driver:
    if not selection.gpus:
        return Driver()
    version = INVENTORY.get(store.config.gpus.nvml_timeout_seconds).driver_version
    specs = store.engine.info().get("CDISpecDirs") or []
    route = driver.choose(store.config.gpus.route, selection.gpus, version, specs)
    return driver.completed(route, selection.gpus, drawing, specs, store.state.file_with)


def make_plan(store: ImageStore, caller: Caller, request: RunRequest, direct: bool, image: Image | None = None) -> Plan:
    """`image` takes the place of the one that the request names."""
    config = store.config
    container.check(request, caller, config)
    selection = functools.reduce(gpus.narrow, request.gpus, task_gpus(config, caller, request.task, direct))
    others = devices.of_task(store, caller.allocation, request.devices)
    selection, chosen, resource_env = choosing.choose(
        request, selection, others, lambda name: devices.shares(caller.allocation).get(name, controller.Share()).amount
    )
    image = image or sources.obtain_for_ranks(store, request, caller.allocation)
    route = _driver(store, selection, bool({"graphics", "display"} & {*container.capabilities(request, image)}))
    if not image.id:
        note = f"{image.name} would be pulled; its variables, entrypoint and directory are missing from this plan"
        selection = replace(selection, warnings=(*selection.warnings, note))
    plan = container.make(request, caller, image, selection, route, config)
    plan = replace(plan, devices=chosen, resource_env=resource_env)
    if (plan.root or request.writable) and not request.dry_run:
        plan = replace(plan, image=copies.owned(store, image, plan.identity, plan.allocation.job))
    return plan
