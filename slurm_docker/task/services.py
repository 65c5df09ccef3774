"""Servers beside the task that its container must reach as well: an X display, and CUDA's MPS."""

import os
import re
from collections.abc import Mapping

from ..common.errors import tell
from ..common.frozen import replace
from ..common.units import clean_path, is_within
from ..plan import front_ends
from ..wire.run import RunRequest
from ..wire.values import Mount

AUTHORITY_INSIDE = "/run/sdocker-xauthority"
MPS_PIPES = "/tmp/nvidia-mps"


def _mount(source: str, target: str, read_only: bool = False) -> Mount:
    """A launcher's files need no mount root of the site's, if they are in the usual places under the usual names."""
    usual = is_within(source, "/tmp", "/run", "/var") and re.search(r"[Xx]auth[^/]*$|/X\d+$|/nvidia-mps$", source)
    return Mount("bind", target, source, read_only, origin="launcher" if usual else "default")


def _cookie(host: Mapping[str, str], given: Mapping[str, str]) -> list[Mount]:
    authority = host.get("XAUTHORITY") or os.path.join(host.get("HOME", "/"), ".Xauthority")
    if "XAUTHORITY" not in given and os.path.isfile(authority) and os.access(authority, os.R_OK):
        return [_mount(os.path.realpath(authority), AUTHORITY_INSIDE, read_only=True)]
    return []


def _warn_if_unusable(display: str, request: RunRequest, has_cookie: bool) -> None:
    if display.startswith("localhost:") and request.network != "host":
        tell(f"warning: the display {display} can't be reached without --network host")
    elif request.hostname and has_cookie:
        tell(f"warning: the cookie for the display {display} holds only under the node's own hostname")


def _local_servers(env: Mapping[str, str]) -> list[Mount]:
    """The socket of a display on this node, and MPS's pipes. Both servers share memory with their clients."""
    mounts = []
    local = re.fullmatch(r"(?:unix)?:([0-9]+)(?:\.[0-9]+)?", env.get("DISPLAY", ""))
    if local and os.path.exists(socket := f"/tmp/.X11-unix/X{local[1]}"):
        mounts.append(_mount(socket, socket))
    pipes = env.get("CUDA_MPS_PIPE_DIRECTORY") or MPS_PIPES
    if pipes.startswith("/") and os.path.isdir(pipes) and any(name.startswith("CUDA_MPS_") for name in env):
        mounts.append(_mount(clean_path(pipes), clean_path(pipes)))
    return mounts


def connected(
    request: RunRequest, host: Mapping[str, str], given: Mapping[str, str]
) -> tuple[RunRequest, dict[str, str]]:
    """The request with the mounts for these, and the variables to set under those that are `given`."""
    if front_ends.is_sandbox(request.front_end):
        return request, {}
    now = {**host, **given}
    env = {}
    mounts = []
    if display := now.get("DISPLAY"):
        env["DISPLAY"] = display
        if mounts := _cookie(host, given):
            env["XAUTHORITY"] = AUTHORITY_INSIDE
        _warn_if_unusable(display, request, has_cookie=bool(mounts))
    servers = _local_servers(now)
    mounts += servers
    taken = [clean_path(mount.target) for mount in request.mounts if mount.kind == "bind"]
    mounts = [mount for mount in mounts if mount.target == AUTHORITY_INSIDE or not is_within(mount.target, *taken)]
    ipc = "shared" if servers and request.ipc == "auto" else request.ipc
    return replace(request, mounts=(*request.mounts, *mounts), ipc=ipc), env
