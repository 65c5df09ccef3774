"""A container in the fields of Docker's `ps` and `inspect`. These are public, so they are spelled out."""

import datetime
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..common.errors import SdockerError
from ..common.units import since
from ..plan import command, references, settings
from ..wire.operations import ContainerInfo, Health
from ..wire.run import Process, RunRequest
from ..wire.values import Mount, Port
from . import network_views

FILTERS = ("id", "name", "label", "status", "exited", "health", "ancestor", "network")


def image_name(name: str) -> str:
    try:
        return name if references.is_id(name) else references.parse(name).short.removesuffix(":latest")
    except SdockerError:
        return name


def _argv(container: ContainerInfo) -> list[str]:
    given = container.settings.process if container.settings else container.metadata
    return command.argv(command.Command(given.arguments, given.entrypoint), container.plan)


def address(port: Port) -> str:
    return f"[{port.address}]:{port.outside}" if ":" in port.address else f"{port.address or '0.0.0.0'}:{port.outside}"


def command_line(container: ContainerInfo) -> str:
    first, *rest = _argv(container)
    return " ".join([first, *(f"'{word}'" if " " in word else word for word in rest)])


def seconds(moment: str) -> float:
    return datetime.datetime.fromisoformat(moment).timestamp()


def _stamp(moment: str) -> str:
    return moment.replace("+00:00", "Z") or "0001-01-01T00:00:00Z"


def status(container: ContainerInfo) -> str:
    if container.state == "created":
        return "Created"
    if container.state == "exited":
        return f"Exited ({container.status}) {since(seconds(container.ended))} ago"
    text = f"Up {since(seconds(container.started))}"
    if container.state == "paused":
        return f"{text} (Paused)"
    if container.health:
        return f"{text} ({container.health.status.replace('starting', 'health: starting')})"
    return text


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
            "network": any(value in (link.endpoint.network, link.network_id) for link in container.links),
            "status": value == container.state,
            "health": value == (container.health.status if container.health else "none"),
            "exited": container.state == "exited" and value == str(container.status),
            "ancestor": image_name(value) == image_name(image.name) or (references.is_id(value) and value in image.id),
        }[key]

    return all(
        (all if key == "label" else any)(fits(key, value) for value in values) for key, values in filters.items()
    )


def _health(health: Health) -> dict[str, Any]:
    log = [
        {"Start": _stamp(each.started), "End": _stamp(each.ended), "ExitCode": each.status, "Output": each.output}
        for each in health.probes
    ]
    return {"Status": health.status, "FailingStreak": health.failures, "Log": log}


def _state(container: ContainerInfo) -> dict[str, Any]:
    return {
        "Status": container.state,
        "Running": container.running,
        "Paused": container.state == "paused",
        "Restarting": False,
        "Dead": False,
        "OOMKilled": container.is_oom_killed,
        "Health": container.health and _health(container.health),
        "Pid": container.pid,
        "ExitCode": container.status,
        "Error": "",
        "StartedAt": _stamp(container.started),
        "FinishedAt": _stamp(container.ended),
    }


def _user(container: ContainerInfo, request: RunRequest) -> str:
    plan = container.plan
    if request.front_end == "docker":
        return request.user or plan.image.user
    return "0:0" if plan.root else f"{(plan.account or plan.identity).uid}:{(plan.account or plan.identity).gid}"


def _config(container: ContainerInfo, request: RunRequest, process: Process) -> dict[str, Any]:
    plan, image = container.plan, container.plan.image
    env = process.env | {name: value for name, value in image.env.items() if name not in process.env}
    keeps_entrypoint = process.entrypoint is None
    check = settings.merged_check(container.metadata.health_check, image.health_check)
    return {
        "Hostname": plan.hostname or os.uname().nodename,
        "Domainname": "",
        "User": _user(container, request),
        "AttachStdin": process.stdin_once,
        "AttachStdout": not request.detach,
        "AttachStderr": not request.detach,
        "ExposedPorts": network_views.exposed_ports(container, request) or None,
        "Tty": process.tty,
        "OpenStdin": process.open_stdin,
        "StdinOnce": process.stdin_once,
        "Env": [f"{name}={value}" for name, value in env.items()],
        "Cmd": process.arguments or (image.command if keeps_entrypoint else None) or None,
        "Healthcheck": settings.health_settings(check) or None,
        "Image": image_name(image.name),
        "Volumes": {path: {} for path in image.volumes} or None,
        "WorkingDir": request.workdir or image.workdir if request.front_end == "docker" else plan.workdir,
        "Entrypoint": (image.entrypoint if keeps_entrypoint else [*filter(None, [process.entrypoint])]) or None,
        "Labels": container.metadata.labels,
        "StopTimeout": container.metadata.stop_seconds,
    }


def _mount(mount: Mount) -> dict[str, Any]:
    fields = {"Type": mount.kind, "Source": mount.source, "Destination": mount.target, "RW": not mount.read_only}
    return fields | {"Name": mount.volume, "Driver": "local" if mount.volume else ""}


def inspection(container: ContainerInfo) -> dict[str, Any]:
    assert container.settings
    plan, metadata = container.plan, container.metadata
    request, process = container.settings.request, container.settings.process
    path, *arguments = _argv(container)
    return {
        "Id": container.id,
        "Created": _stamp(container.created),
        "Path": path,
        "Args": arguments,
        "State": _state(container),
        "Image": plan.image.id,
        "Name": f"/{container.name}",
        "RestartCount": 0,
        "Driver": "overlay",
        "Platform": "linux",
        "HostConfig": {
            "AutoRemove": metadata.remove,
            **network_views.host_config(request),
            "IpcMode": "host" if plan.host_ipc else "private",
            "PidMode": "host" if plan.host_pid else "",
            "Privileged": False,
            "ReadonlyRootfs": plan.read_only,
            "ShmSize": plan.shm_size,
            "Memory": plan.memory_limit or plan.allocation.memory,
            "NanoCpus": request.cpus * 10**9,
            "PidsLimit": request.pids_limit or None,
            "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
            "ExtraHosts": [":".join(entry) for entry in request.extra_hosts] or None,
            "CpusetCpus": plan.allocation.cpus,
            "LogConfig": {"Type": plan.log_driver},
        },
        "Mounts": [_mount(mount) for mount in plan.mounts if mount.kind in ("bind", "volume", "tmpfs")],
        "Config": _config(container, request, process),
        "NetworkSettings": network_views.settings(container, request),
        "Slurm": {"Job": plan.allocation.job, "Step": plan.allocation.step, "Gpus": [gpu.uuid for gpu in plan.gpus]},
    }
