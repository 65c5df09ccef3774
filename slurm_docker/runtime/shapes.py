"""The little that Docker is told of a sandbox: its namespaces, its log and its filter."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..plan.model import EMPTY_IMAGE, NETWORK_FILES, Plan
from ..wire.config import Config
from ..wire.values import Mount

# Docker's own default is no limit, on a disk that has no quotas.
LOG_OPTIONS = {"json-file": {"max-size": "100m"}}
# The shim needs these to take the caller's identity, and then has none.
FOR_IDENTITY = ("SETUID", "SETGID", "CHOWN")


@dataclass(frozen=True)
class Shape:
    """Any sandbox of a plan's shape will do for it."""

    socket: str
    runtime: str
    is_filtered: bool
    # Docker copies the node's hosts and resolver when it starts a sandbox, and may forget one when it restarts.
    node_files: tuple[object, ...]
    network: str = "host"
    host_ipc: bool = False
    host_pid: bool = False
    low_ports: bool = False
    hostname: str = ""
    extra_hosts: tuple[tuple[str, str], ...] = ()
    log_driver: str = "none"
    makes_namespaces: bool = False


def file_version(path: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_ctime_ns
    return None


def _shape(config: Config, **particular: Any) -> Shape:
    node_files = (os.uname().nodename, *map(file_version, (*NETWORK_FILES, config.docker.socket)))
    is_filtered = config.privileges.filter == "docker"
    return Shape(config.docker.socket, config.docker.runtime, is_filtered, node_files, **particular)


def usual(config: Config) -> list[Shape]:
    """A lone task's and a rank's."""
    return [_shape(config, host_ipc=is_rank, host_pid=is_rank) for is_rank in (False, True)]


def of_plan(config: Config, plan: Plan) -> Shape:
    return _shape(
        config,
        network=plan.network,
        host_ipc=plan.host_ipc,
        host_pid=plan.host_pid,
        low_ports=plan.low_ports and plan.network != "host",
        hostname=plan.hostname,
        extra_hosts=plan.extra_hosts,
        log_driver=plan.log_driver,
        makes_namespaces=plan.account is not None and config.privileges.filter == "docker",
    )


def _bind(mount: Mount) -> dict[str, Any]:
    options = {"BindOptions": {"Propagation": "rslave"}} if mount.follows_host else {}
    return {"Type": "bind", "Source": mount.source, "Target": mount.target, "ReadOnly": mount.read_only, **options}


def _confinement(shape: Shape) -> dict[str, Any]:
    if not shape.is_filtered:
        lifted = ["seccomp=unconfined", "apparmor=unconfined", "label=disable"]
        return {
            "CapAdd": FOR_IDENTITY,
            "SecurityOpt": ["no-new-privileges", *lifted],
            "MaskedPaths": [],
            "ReadonlyPaths": [],
        }
    # Docker's seccomp filter allows some calls that need no privilege only with these in the bounding set: those for
    # NUMA, for reaching another rank's memory and descriptors, and for user namespaces.
    bounding = ["SYS_NICE", "SYS_PTRACE", *["SYS_ADMIN"] * shape.makes_namespaces]
    return {"CapAdd": [*FOR_IDENTITY, *bounding], "SecurityOpt": ["no-new-privileges"]}


def _namespaces(shape: Shape) -> dict[str, Any]:
    first_port = "0" if shape.low_ports else "1024"
    return {
        "UsernsMode": "host",
        "CgroupnsMode": "host",
        "UTSMode": "" if shape.hostname else "host",
        "ExtraHosts": [f"{name}:{address}" for name, address in shape.extra_hosts],
        "NetworkMode": shape.network,
        # Docker opens the low ports to all, and through NAT they would pass for root's with an NFS server.
        "Sysctls": {} if shape.network == "host" else {"net.ipv4.ip_unprivileged_port_start": first_port},
        "IpcMode": "host" if shape.host_ipc else "private",
        "PidMode": "host" if shape.host_pid else "",
    }


def configuration(shape: Shape, entrypoint: list[str], mounts: Sequence[Mount]) -> dict[str, Any]:
    """`mounts` are the ones that Docker is to make, which in site mode are never a user's."""
    return {
        "Image": EMPTY_IMAGE,
        "Hostname": shape.hostname,
        "Entrypoint": entrypoint,
        "Cmd": [],
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGTERM",
        "Labels": {"sdocker.job": ""},
        "HostConfig": {
            "Runtime": shape.runtime,
            "Init": False,
            "CapDrop": ["ALL"],
            **_confinement(shape),
            **_namespaces(shape),
            "LogConfig": {"Type": shape.log_driver, "Config": LOG_OPTIONS.get(shape.log_driver, {})},
            "Mounts": [_bind(mount) for mount in mounts if mount.kind == "bind"],
        },
    }
