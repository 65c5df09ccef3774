"""Gathers the node's facts for the planner. Both modes plan through here."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Protocol

from ..common import caching, mountinfo
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..devices import cdi, driver
from ..plan import accounts, container, front_ends, gpus, requirements
from ..plan import devices as choosing
from ..plan.container import Caller
from ..plan.model import Driver, Plan
from ..slurm import conf, controller, gres
from ..wire import addresses, files
from ..wire.config import Config
from ..wire.driver import Inventory
from ..wire.run import RunRequest, TaskView
from ..wire.values import Account, Gpu, IdMaps, Image, Selection
from . import devices, uplink

PROLOG_RECORDS = "/run/sdocker/jobs"
# These are there to be mounted on, so a mount on one hides nothing.
EMPTY_IN_PROC = ("/proc/sys/fs/binfmt_misc", "/proc/fs/nfsd", "/proc/openprom", "/proc/xen")


@caching.for_seconds(2)
def _is_proc_covered() -> bool:
    """If the node covers a part of /proc, as lxcfs does, the kernel lets no user mount another."""
    return any(entry.point not in EMPTY_IN_PROC for entry in mountinfo.read(below="/proc"))


def _recorded_indices(job: int) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError, files.Unreadable), open(f"{PROLOG_RECORDS}/{job}", errors="replace") as file:
        return files.job_gpus(file.read())
    return None


@functools.cache
def _controllers_indices(job: int, _run: int) -> tuple[int, ...]:
    return controller.gpu_indices(job, conf.node_name())


class Facts(Protocol):
    """What a keeper and direct mode find out in different ways."""

    @property
    def specs(self) -> cdi.Specs: ...

    @property
    def sees_all_gpus(self) -> bool:
        """Whether the inventory was taken outside any device filter."""

    def inventory(self) -> Inventory: ...

    def usable(self, paths: Sequence[str]) -> Sequence[str]:
        """Returns the devices that the task may open."""

    def file_with(self, text: str) -> str:
        """Returns the path of a file that has this text."""

    def image(self, request: RunRequest) -> Image: ...

    def account(self, image: Image, user: str) -> Account: ...

    def maps(self, account: Account, image: Image) -> IdMaps: ...


def task_gpus(node: Facts, caller: Caller, task: TaskView) -> Selection:
    job = caller.allocation.job
    step = caller.allocation.step
    if job == addresses.NO_JOB:
        return Selection()
    recorded = _recorded_indices(job)

    def node_gpus() -> tuple[Gpu, ...]:
        found = node.inventory().gpus
        if task.filtered and not node.sees_all_gpus:
            return gres.numbered_among_hidden(found, step, task.variables)
        return gres.numbered(found)

    def job_indices() -> tuple[int, ...]:
        if recorded is None:
            # A task with all of the node's GPUs sees no filter. A thousand such nodes must not all ask.
            return gpus.indices_by_variables(task, job, step) or _controllers_indices(job, caller.allocation.run)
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
    def __init__(self, config: Config, caller: Caller, node: Facts, direct: bool = False) -> None:
        self.config = config
        self.caller = caller
        self.node = node
        self.direct = direct

    def task_gpus(self, task: TaskView) -> Selection:
        return task_gpus(self.node, self.caller, task)

    def driver(self, request: RunRequest, image: Image, selection: Selection) -> tuple[Driver, tuple[str, ...]]:
        """Returns the driver's files for these GPUs, and warnings about the image's requirements."""
        if not selection.gpus:
            return Driver(), ()
        found = self.node.inventory()
        route = driver.choose(self.config.gpus.route, selection.gpus, found.driver_version, self.node.specs)
        drawing = bool({"graphics", "display"} & {*container.capabilities(request, image)})
        route = driver.completed(route, selection.gpus, drawing, self.node.file_with)
        if route.route == "amd":
            return route, ()
        if not self.direct:
            route = driver.with_channels(route, request.task.channels)
        wanted = requirements.among(image.env | request.requirements)
        return route, requirements.check(wanted, image.name, found.driver_version, found.cuda_version, selection.gpus)

    def _user(self, request: RunRequest, image: Image) -> str:
        """Returns the image's user that the command appears as, or "" for the caller."""
        identity = self.caller.identity
        # Direct mode has to copy an image to give it a root.
        if front_ends.is_sandbox(request.front_end) and not self.direct:
            return accounts.in_sandbox(request.user, image.user, identity)
        return request.user if container.is_other_user(request.user, identity) else ""

    def plan(self, request: RunRequest, image: Image | None = None) -> Plan:
        """`image` takes the place of the one that the request names."""
        allocation = self.caller.allocation
        request = front_ends.with_defaults(request)
        container.check(request, self.caller, self.config)
        if request.network == "bridge" and not self.direct:
            uplink.require()
        if request.network != "host" and not self.direct:
            request = replace(request, extra_hosts=tuple(map(uplink.resolved, request.extra_hosts)))
        if request.pid == "auto" and not self.direct and _is_proc_covered():
            request = replace(request, pid="shared")
        selection = functools.reduce(gpus.narrow, request.gpus, self.task_gpus(request.task))
        # In direct mode the specs cost a question to Docker.
        specs = self.node.specs if self.config.devices.cdi_kinds else cdi.Specs(())
        others = devices.of_task(self.config.devices, specs, allocation, request.devices, self.node.usable)
        selection, chosen, resource_env = choosing.choose(
            request, selection, others, lambda name: devices.share(allocation, name).amount
        )
        image = image or self.node.image(request)
        route, warnings = self.driver(request, image, selection)
        if not image.id:
            note = f"{image.name} would be pulled; its variables, entrypoint and directory are missing from this plan"
            warnings += (note,)
        user = self._user(request, image)
        account = self.node.account(image, user) if user else None
        plan = container.make(request, self.caller, image, selection, route, self.config, account)
        return replace(
            plan,
            ids=self.node.maps(account, image) if account else None,
            devices=chosen,
            resource_env={name: value for each in chosen for name, value in each.edits.env} | resource_env,
            warnings=plan.warnings + warnings + (() if self.direct else cdi.unmet_hooks(chosen)),
        )
