"""A container in the fields of Docker's `ps` and `inspect`. These are public, so they are spelled out."""

import datetime
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.errors import SdockerError
from ...plan import command, references
from ...wire.operations import ContainerInfo
from ...wire.values import Port
from . import output

TITLES = {
    "ID": "CONTAINER ID",
    "Image": "IMAGE",
    "Command": "COMMAND",
    "CreatedAt": "CREATED AT",
    "RunningFor": "CREATED",
    "Status": "STATUS",
    "State": "STATE",
    "Ports": "PORTS",
    "Names": "NAMES",
    "Labels": "LABELS",
    "Mounts": "MOUNTS",
    "Networks": "NETWORKS",
}
FILTERS = ("id", "name", "label", "status", "exited", "ancestor")


def _image(name: str) -> str:
    try:
        return name if references.is_id(name) else references.parse(name).short.removesuffix(":latest")
    except SdockerError:
        return name


def _argv(container: ContainerInfo) -> list[str]:
    return command.argv(command.Command(container.metadata.arguments, container.metadata.entrypoint), container.plan)


def address(port: Port) -> str:
    return f"[{port.address}]:{port.outside}" if ":" in port.address else f"{port.address or '0.0.0.0'}:{port.outside}"


def _command_line(container: ContainerInfo, whole: bool) -> str:
    first, *rest = _argv(container)
    words = " ".join([first, *(f"'{word}'" if " " in word else word for word in rest)])
    return words if whole or len(words) <= 20 else f"{words[:19]}…"


def row(container: ContainerInfo, whole: bool) -> dict[str, Any]:
    ports = container.metadata.ports if container.running else ()
    return {
        "ID": container.id if whole else container.id[:12],
        "Image": _image(container.plan.image.name),
        "Command": json.dumps(_command_line(container, whole), ensure_ascii=False),
        "CreatedAt": output.date(datetime.datetime.fromisoformat(container.started).timestamp()),
        "RunningFor": f"{output.since(container.started)} ago",
        "Status": f"Up {output.since(container.started)}"
        if container.running
        else f"Exited ({container.status}) {output.since(container.ended)} ago",
        "State": "running" if container.running else "exited",
        "Ports": ", ".join(f"{address(port)}->{port.inside}/tcp" for port in ports),
        "Names": container.name,
        "Labels": ",".join(f"{key}={value}" for key, value in container.metadata.labels.items()),
        "Label": lambda key: container.metadata.labels.get(key, ""),
        "Mounts": ",".join(mount.source for mount in container.plan.mounts if mount.kind == "bind"),
        "Networks": container.plan.network,
    }


def matches(container: ContainerInfo, filters: Mapping[str, Sequence[str]]) -> bool:
    labels, image = container.metadata.labels, container.plan.image

    def fits(key: str, value: str) -> bool:
        if key == "name":
            try:
                return any(re.search(value, name) for name in (container.name, f"/{container.name}"))
            except re.error as error:
                raise SdockerError(f"--filter name={value}: {error}", "it is a regular expression") from None
        return {
            "id": container.id.startswith(value),
            "label": value in labels or value in (f"{name}={text}" for name, text in labels.items()),
            "status": value == ("running" if container.running else "exited"),
            "exited": not container.running and value == str(container.status),
            "ancestor": _image(value) == _image(image.name) or (references.is_id(value) and value in image.id),
        }[key]

    return all(
        (all if key == "label" else any)(fits(key, value) for value in values) for key, values in filters.items()
    )


def _state(container: ContainerInfo) -> dict[str, Any]:
    return {
        "Status": "running" if container.running else "exited",
        "Running": container.running,
        "Paused": False,
        "Restarting": False,
        "Dead": False,
        "OOMKilled": container.is_oom_killed,
        "Health": None,
        "Pid": container.pid,
        "ExitCode": container.status,
        "Error": "",
        "StartedAt": container.started.replace("+00:00", "Z"),
        "FinishedAt": container.ended.replace("+00:00", "Z") or "0001-01-01T00:00:00Z",
    }


def _config(container: ContainerInfo) -> dict[str, Any]:
    plan, metadata = container.plan, container.metadata
    return {
        "User": "0:0" if plan.root else f"{(plan.account or plan.identity).uid}:{(plan.account or plan.identity).gid}",
        "Image": _image(plan.image.name),
        "Hostname": plan.hostname or os.uname().nodename,
        "Cmd": metadata.arguments or (plan.image.command if metadata.entrypoint is None else None),
        "Entrypoint": (plan.image.entrypoint if metadata.entrypoint is None else [*filter(None, [metadata.entrypoint])])
        or None,
        "WorkingDir": plan.workdir,
        "Labels": metadata.labels,
    }


def inspection(container: ContainerInfo) -> dict[str, Any]:
    plan, metadata = container.plan, container.metadata
    path, *arguments = _argv(container)
    ports: dict[str, list[dict[str, str]]] = {}
    for port in metadata.ports:
        ports.setdefault(f"{port.inside}/tcp", []).append(
            {"HostIp": port.address or "0.0.0.0", "HostPort": str(port.outside)}
        )
    has_address = plan.network not in ("host", "none")
    return {
        "Id": container.id,
        "Created": container.started.replace("+00:00", "Z"),
        "Path": path,
        "Args": arguments,
        "State": _state(container),
        "Image": plan.image.id,
        "Name": f"/{container.name}",
        "RestartCount": 0,
        "HostConfig": {
            "AutoRemove": metadata.remove,
            "NetworkMode": plan.network,
            "PortBindings": ports,
            "IpcMode": "host" if plan.host_ipc else "private",
            "PidMode": "host" if plan.host_pid else "",
            "Privileged": False,
            "ReadonlyRootfs": plan.read_only,
            "ShmSize": plan.shm_size,
            "Memory": plan.memory_limit or plan.allocation.memory,
            "CpusetCpus": plan.allocation.cpus,
            "LogConfig": {"Type": plan.log_driver},
        },
        "Mounts": [
            {"Type": mount.kind, "Source": mount.source, "Destination": mount.target, "RW": not mount.read_only}
            for mount in plan.mounts
            if mount.kind in ("bind", "tmpfs")
        ],
        "Config": _config(container),
        "NetworkSettings": {"Ports": ports if container.running else {}}
        | ({} if has_address else {"IPAddress": "", "Networks": {plan.network: {"IPAddress": ""}}}),
        "Slurm": {"Job": plan.allocation.job, "Step": plan.allocation.step, "Gpus": [gpu.uuid for gpu in plan.gpus]},
    }
