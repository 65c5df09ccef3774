"""What differs between the front ends. Each has the defaults of the tool that it stands for."""

import os

from ..common.frozen import dataclass, replace
from ..wire.run import FrontEnd, RunRequest


@dataclass(frozen=True)
class Defaults:
    network: str = "host"
    # A sandbox gets what Docker gives a container, and of its caller's only what was asked for. docs/docker.md has it.
    is_sandbox: bool = False
    # The exit status whenever a command can't be started. With 0 it is 125, 126 or 127, as in Docker.
    status: int = 0
    # Docker has none, but here one that forks without end would take the processes that the job's user may have.
    pids_limit: int = 0


DEFAULTS: dict[FrontEnd, Defaults] = {
    "sdocker": Defaults(),
    "spank": Defaults(),
    "docker": Defaults(network="bridge", is_sandbox=True, pids_limit=4096),
    "apptainer": Defaults(status=255),
}


def is_sandbox(front_end: FrontEnd) -> bool:
    return DEFAULTS[front_end].is_sandbox


def _as_sandbox(request: RunRequest) -> RunRequest:
    request = replace(
        request,
        mounts=tuple(mount for mount in request.mounts if mount.origin == "user"),
        mount_directory=False,
        unmounts=("/",),
        ipc="host" if request.ipc == "host" else "private",
        pid="host" if request.pid == "host" else "private",
    )
    if request.network == "host":
        # It has the node's name, as in Docker. A launch's ranks share it, so MPI finds its peers' memory.
        return request
    request = replace(request, task=replace(request.task, launch=""))
    if request.hostname:
        return request
    digits = request.kept_id[:12] or os.urandom(6).hex()
    return replace(request, hostname=digits, id_start=digits)


def with_defaults(request: RunRequest) -> RunRequest:
    """Fills in what a request for a new container has left open. Doing that again changes nothing."""
    defaults = DEFAULTS[request.front_end]
    if not request.network:
        request = replace(request, network=defaults.network)
    return _as_sandbox(request) if defaults.is_sandbox else request
