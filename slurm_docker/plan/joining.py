"""The plan for a task that enters a running container."""

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import clean_path
from ..wire.config import Config
from ..wire.run import Description, RunRequest
from ..wire.values import Identity, Selection
from . import container, gpus
from .container import Caller


def _user(request: RunRequest, caller: Caller, running: Description) -> tuple[Identity, bool]:
    """With whether the task is to appear as root."""
    if not request.user:
        return running.identity, running.root
    root = container.wants_root(request.user, caller.identity)
    if root and not running.root:
        raise SdockerError(
            f"{request.name} was not started as root", "start it with -u 0 or --container-remap-root, or leave that out"
        )
    identity = container.identity_for(request.user, caller.identity)
    if ":" in request.user and not root and identity.gid != running.identity.gid:
        raise SdockerError(f"--user {request.user}: {request.name} runs with another group", "leave the group out")
    return identity, root


def _unmounted(request: RunRequest, running: Description) -> tuple[str, ...]:
    missing = [m.target for m in request.mounts if m.origin == "user" and m not in running.mounts]
    return (f"{request.name} is running, so {', '.join(missing)} can't be mounted in it",) if missing else ()


def make(
    request: RunRequest, caller: Caller, selection: Selection, name: str, running: Description, config: Config
) -> Description:
    """`running` describes the container, which Docker knows as `name`."""
    identity, root = _user(request, caller, running)
    if request.workdir and not request.workdir.startswith("/"):
        raise SdockerError(f"the working directory {request.workdir!r} is not absolute", "start it with /")
    warnings = container.privilege_warnings(request, identity, config) + _unmounted(request, running)
    own = {gpu.uuid for gpu in selection.gpus}
    shared = tuple(gpu for gpu in running.gpus if gpu.uuid in own)
    present = [gpu for gpu in running.gpus if gpu in shared or gpus.can_open(request.task, gpu)]
    return replace(
        running,
        identity=replace(running.identity, home=identity.home),
        allocation=caller.allocation,
        workdir=clean_path(request.workdir or running.workdir),
        log_driver="none",
        memory_limit=0,
        warnings=warnings,
        root=root,
        gpus=shared,
        joins=name,
        joined_gpus=gpus.indices_inside(shared, present),
    )
