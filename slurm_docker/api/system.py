"""/_ping, /version and /info."""

import datetime
import os
import platform
from typing import Any

from .. import __version__
from ..common.units import architecture
from ..keeper import callers
from ..wire import operations as op
from . import node
from .http import Answer, BadRequest, Request, Response, Routes

# Programs ask for Docker's version to learn which options they may use. These are of the release that sdocker follows.
DOCKER_VERSION = "26.1.0"
API_VERSION = "1.45"
NEWEST, OLDEST = (1, 45), (1, 24)
STORAGE_DRIVER = "overlay"

route = Routes()


def agreed(version: tuple[int, int] | None) -> tuple[int, int]:
    """Go's clients read the newest version from the first of these messages."""
    if version is None:
        return NEWEST
    named = "client version {}.{}".format(*version)
    if version > NEWEST:
        raise BadRequest(f"{named} is too new. Maximum supported API version is {API_VERSION}")
    if version < OLDEST:
        raise BadRequest("{} is too old. Minimum supported API version is {}.{}".format(named, *OLDEST))
    return version


@route("GET", "/_ping")
@route("HEAD", "/_ping")
def ping(_: Request) -> Answer:
    # With the first builder, clients send a plain POST /build.
    headers = {"Content-Type": "text/plain; charset=utf-8", "Builder-Version": "1", "Swarm": "inactive"}
    return Response(200, b"OK", headers)


def version_facts() -> dict[str, Any]:
    details = {
        "ApiVersion": API_VERSION,
        "MinAPIVersion": "{}.{}".format(*OLDEST),
        "Os": "linux",
        "Arch": architecture(),
        "KernelVersion": os.uname().release,
        "GitCommit": f"sdocker-{__version__}",
        "GoVersion": "",
    }
    return details | {
        "Platform": {"Name": f"sdocker {__version__}"},
        "Version": DOCKER_VERSION,
        "Components": [{"Name": "Engine", "Version": DOCKER_VERSION, "Details": details}],
    }


@route("GET", "/version")
def version(_: Request) -> Answer:
    return version_facts()


def node_facts() -> dict[str, Any]:
    """Returns the part of `info` that needs no job."""
    return {
        "ID": os.uname().nodename,
        "Name": os.uname().nodename,
        "ServerVersion": DOCKER_VERSION,
        "Driver": STORAGE_DRIVER,
        "OSType": "linux",
        "OperatingSystem": f"sdocker {__version__}",
        "Architecture": platform.machine(),
        "KernelVersion": os.uname().release,
        "NCPU": len(os.sched_getaffinity(0)),
        "SystemTime": datetime.datetime.now(datetime.timezone.utc).isoformat(),
        "IndexServerAddress": "https://index.docker.io/v1/",
        "LoggingDriver": "json-file",
        "CgroupDriver": "none",
        "MemoryLimit": True,
        "PidsLimit": True,
        "CPUSet": True,
        "IPv4Forwarding": True,
        "Debug": False,
        "DefaultRuntime": "runc",
        "Runtimes": {name: {"path": "sdocker"} for name in ("runc", "nvidia")},
        "Plugins": {"Volume": ["local"], "Network": ["bridge", "host", "null"], "Log": ["json-file", "local"]},
        "SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless"],
        "Swarm": {"LocalNodeState": "inactive", "NodeID": "", "ControlAvailable": False},
    }


@route("GET", "/info")
def info(_: Request) -> Answer:
    states = [each.state for each in node.ask(op.ListContainers(ended_too=True))]
    # Every command imports this module, and few of them need the store.
    from ..images.library import Library

    caller = callers.own_caller()
    return node_facts() | {
        "Images": len({row.id for row in Library(quiet=True).listing()}),
        "ExperimentalBuild": False,
        "Containers": len(states),
        "ContainersRunning": states.count("running"),
        "ContainersPaused": states.count("paused"),
        "ContainersStopped": states.count("created") + states.count("exited"),
        "MemTotal": caller.allocation.memory or caller.node_memory,
    }
