"""The plan for a task that enters a running container."""

import functools
from collections.abc import Callable

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import clean_path, is_within
from ..wire.config import Config
from ..wire.run import FILE_IMAGE, Description, RunRequest
from ..wire.values import Account, Image, Selection
from . import container, front_ends, gpus, references
from .container import Caller
from .mounts import home_inside


def _as_other_user(request: RunRequest, running: Description, look_up: Callable[[str], Account]) -> Description:
    started_as = running.account
    if started_as is None:
        raise SdockerError(
            f"{request.name} was not started as root", "start it with -u 0 or --container-remap-root, or leave that out"
        )
    account = look_up(request.user)
    if not running.has_range and (account.uid, account.gid) != (started_as.uid, started_as.gid):
        raise SdockerError(
            f"--user {request.user}: {request.name} has only the user {started_as.name}, as you have no range of ids",
            "leave --user out, or ask the admins for a range",
        )
    identity = replace(running.identity, home=home_inside(account.name, account.home))
    return replace(running, identity=identity, account=account, root=account.uid == 0)


def _as_caller(request: RunRequest, caller: Caller, running: Description) -> Description:
    identity = container.identity_for(request.user, caller.identity)
    if ":" in request.user and identity.gid != running.identity.gid:
        raise SdockerError(f"--user {request.user}: {request.name} runs with another group", "leave the group out")
    return replace(running, identity=replace(running.identity, home=identity.home), account=None, root=False)


def as_user(
    request: RunRequest, caller: Caller, running: Description, look_up: Callable[[str], Account]
) -> Description:
    """Describes the container as the task's --user has it. `look_up` finds a user in the container's files."""
    is_in_sandbox = front_ends.is_sandbox(running.front_end) and running.account is not None
    if request.user and (is_in_sandbox or container.is_other_user(request.user, caller.identity)):
        return _as_other_user(request, running, look_up)
    return _as_caller(request, caller, running) if request.user else running


def _unmet(request: RunRequest, running: Description) -> list[str]:
    """Returns what the request asks for, and a container that runs can no longer be given."""
    shown = {(mount.target, mount.source, mount.read_only) for mount in running.mounts}
    homes = (running.identity.home, "/root")
    wanted = [m for m in request.mounts if m.origin == "user" or (m.kind == "bind" and m.target in homes)]
    unmet = [
        f"{m.source or m.kind} mounted {'read-only' if m.read_only else 'writable'} at {m.target}"
        for m in wanted
        if (clean_path(m.target), m.source, m.read_only) not in shown
    ]
    kept = [m.target for m in running.mounts if m.kind == "bind" and m.target not in [each.target for each in wanted]]
    unmet += [f"{target} unmounted" for target in kept if is_within(target, *request.unmounts)]
    defaults = {m.target for m in running.mounts if m.origin == "default"}
    shows_home = bool(defaults.intersection(kept, homes))
    lacking = {
        "your home unmounted": request.without_home and shows_home,
        "a network of its own": request.network == "none" and running.network != "none",
        "an IPC namespace of its own": request.ipc == "private" and running.host_ipc,
        "a host name of its own": request.hostname and not running.hostname,
        "read-only files": request.read_only and not running.read_only,
        "writable files": request.writable and running.read_only,
    }
    return unmet + [what for what, lacks in lacking.items() if lacks]


def _warnings(request: RunRequest, running: Description) -> tuple[str, ...]:
    if request.outside_commands and not running.outside_commands:
        return (f"{request.name} was started without Slurm's commands",)
    return ()


def check_image(request: RunRequest, existing: Image) -> None:
    """A container keeps the image that it was made from, so a request for another can't be met."""
    if not request.image:
        return
    if request.image.startswith(FILE_IMAGE) and request.image.count(":") > 1:
        asked = request.image.split(":", 2)[2]
    else:
        asked = request.image if references.is_id(request.image) else str(references.parse(request.image))
    if asked != existing.name and not existing.id.removeprefix("sha256:").startswith(asked.removeprefix("sha256:")):
        raise SdockerError(
            f"the container {request.name} was made from {existing.name}, so it can't run {asked}",
            f"choose another name, leave the image out, or remove that one: sdocker rm -f {request.name}",
        )


def make(
    request: RunRequest, caller: Caller, selection: Selection, name: str, running: Description, config: Config
) -> Description:
    """`running` describes the container, whose ID is `name`."""
    if request.workdir and not request.workdir.startswith("/"):
        raise SdockerError(f"the working directory {request.workdir!r} is not absolute", "start it with /")
    if unmet := _unmet(request, running):
        raise SdockerError(
            f"{request.name} is running, so a task that joins it can't have {' or '.join(unmet)}",
            f"give that option when it starts, or name it {request.name}:no_exec to start beside it with its files",
        )
    warnings = container.privilege_warnings(request, caller.identity, config) + _warnings(request, running)
    own = {gpu.uuid for gpu in functools.reduce(gpus.narrow, request.gpus, selection).gpus}
    shared = tuple(gpu for gpu in running.gpus if gpu.uuid in own)
    if request.reuse != "guest" and len(shared) < len(own):
        warnings += (f"{request.name} is running, and has only {len(shared)} of this task's {len(own)} GPUs",)
    present = [gpu for gpu in running.gpus if gpu in shared or gpus.can_open(request.task, gpu)]
    return replace(
        running,
        allocation=caller.allocation,
        workdir=clean_path(request.workdir or running.workdir),
        log_driver="none",
        warnings=warnings,
        gpus=shared,
        joins=name,
        joined_gpus=gpus.indices_inside(shared, present),
    )
