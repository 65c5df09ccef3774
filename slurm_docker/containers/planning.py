"""Gathers the node's facts for the planner. Both modes plan through here."""

import contextlib
import functools

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..devices import driver, inventory
from ..images import copies, sources
from ..images.store import ImageStore
from ..plan import container, gpus
from ..plan import devices as choosing
from ..plan.container import Caller
from ..plan.model import Driver, Plan
from ..slurm import conf, controller, gres
from ..wire import files
from ..wire.config import Config
from ..wire.run import RunRequest, TaskView
from ..wire.values import Gpu, Image, Selection
from . import devices

PROLOG_RECORDS = "/run/sdocker/jobs"


def _recorded_indices(job: int) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError, files.Unreadable), open(f"{PROLOG_RECORDS}/{job}", errors="replace") as file:
        return files.job_gpus(file.read())
    return None


def task_gpus(config: Config, node: inventory.Cache, caller: Caller, task: TaskView, direct: bool) -> Selection:
    job, step = caller.allocation.job, caller.allocation.step
    recorded = _recorded_indices(job)
    # A task's claim of a device filter lifts the job's bound, so it is believed only where Slurm has one.
    if task.filtered and not direct and conf.directory() and not conf.is_on("cgroup.conf", "ConstrainDevices"):
        task = replace(task, filtered=False)

    def node_gpus() -> tuple[Gpu, ...]:
        found = node.get(config.gpus.nvml_timeout_seconds).gpus
        if direct and task.filtered:
            return gres.numbered_among_hidden(found, step, task.variables)
        return gres.numbered(found)

    def job_indices() -> tuple[int, ...]:
        if recorded is None:
            return controller.gpu_indices(job, conf.node_name())
        # Of a job with GPUs of several types, Slurm tells the prolog only one type's.
        if recorded and len(gres.type_order(conf.node_name())) > 1:
            return tuple({*recorded, *devices.share(caller.allocation, "gpu").indices})
        return recorded

    selection = gpus.of_task(task, step, node_gpus, job_indices)
    if recorded is not None and len(selection.gpus) > len(recorded) and len(selection.gpus) > len(job_indices()):
        raise SdockerError(
            f"this task can open {len(selection.gpus)} GPUs, but job {job} has {len(recorded)} here",
            "tell the admins; gres.conf may leave some out",
        )
    return selection


class Planner:
    def __init__(self, store: ImageStore, node: inventory.Cache, caller: Caller, direct: bool = False) -> None:
        self.store, self.config, self.inventory, self.caller, self.direct = store, store.config, node, caller, direct

    def task_gpus(self, task: TaskView) -> Selection:
        return task_gpus(self.config, self.inventory, self.caller, task, self.direct)

    def _driver(self, selection: Selection, drawing: bool) -> Driver:
        if not selection.gpus:
            return Driver()
        version = self.inventory.get(self.config.gpus.nvml_timeout_seconds).driver_version
        specs = self.store.engine.info().get("CDISpecDirs") or []
        route = driver.choose(self.config.gpus.route, selection.gpus, version, specs)
        return driver.completed(route, selection.gpus, drawing, specs, self.store.state.file_with)

    def plan(self, request: RunRequest, image: Image | None = None) -> Plan:
        """`image` takes the place of the one that the request names."""
        allocation = self.caller.allocation
        container.check(request, self.caller, self.config)
        selection = functools.reduce(gpus.narrow, request.gpus, self.task_gpus(request.task))
        others = devices.of_task(self.store, allocation, request.devices)
        selection, chosen, resource_env = choosing.choose(
            request, selection, others, lambda name: devices.share(allocation, name).amount
        )
        image = image or sources.obtain_for_ranks(self.store, request, allocation)
        route = self._driver(selection, bool({"graphics", "display"} & {*container.capabilities(request, image)}))
        if not image.id:
            note = f"{image.name} would be pulled; its variables, entrypoint and directory are missing from this plan"
            selection = replace(selection, warnings=(*selection.warnings, note))
        plan = container.make(request, self.caller, image, selection, route, self.config)
        plan = replace(plan, devices=chosen, resource_env=resource_env)
        if (plan.root or request.writable) and not request.dry_run:
            plan = replace(plan, image=copies.owned(self.store, image, plan.identity, allocation.job))
        return plan
