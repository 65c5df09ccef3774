"""The plan for a task that enters a running container."""

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import clean_path
from ..wire.config import Config
from ..wire.run import RunRequest
from ..wire.values import Selection
from . import container, gpus
from .container import Caller
from .model import Plan


def make(request: RunRequest, caller: Caller, selection: Selection, name: str, running: Plan, config: Config) -> Plan:
    """`running` is the plan of the container, which Docker knows as `name`."""
    root = container.wants_root(request.user, caller.identity) if request.user else running.root
    if root and not running.root:
        raise SdockerError(
            f"{request.name} was not started as root", "start it with -u 0 or --container-remap-root, or leave that out"
        )
    identity = container.identity_for(request.user, caller.identity) if request.user else running.identity
    if ":" in request.user and not root and identity.gid != running.identity.gid:
        raise SdockerError(f"--user {request.user}: {request.name} runs with another group", "leave the group out")
    if request.workdir and not request.workdir.startswith("/"):
        raise SdockerError(f"the working directory {request.workdir!r} is not absolute", "start it with /")
    warnings = container.privilege_warnings(request, identity, config)
    missing = [m.target for m in request.mounts if m.origin == "user" and m not in running.mounts]
    if missing:
        warnings += (f"{request.name} is running, so {', '.join(missing)} can't be mounted in it",)
    own = {gpu.uuid for gpu in selection.gpus}
    shared = tuple(gpu for gpu in running.gpus if gpu.uuid in own)
    present = [gpu for gpu in running.gpus if gpu in shared or gpus.can_open(request.task, gpu)]
    return replace(
        running,
        identity=replace(running.identity, home=identity.home),
        allocation=caller.allocation,
        hard_limits=caller.hard_limits,
        workdir=clean_path(request.workdir or running.workdir),
        log_driver="none",
        memory_limit=0,
        warnings=warnings,
        root=root,
        gpus=shared,
        joins=name,
        joined_gpus=gpus.indices_inside(shared, present),
    )
