"""A container in the fields of Docker's `ps` and `inspect`. These are public, so they are spelled out."""

import contextlib
import datetime
import json
import os
import time
from collections.abc import Callable
from typing import Any

from ..common import kernel
from ..common.errors import SdockerError
from ..common.filters import Filters, has_name, passes
from ..common.units import parse_duration, since
from ..plan import command, references, settings
from ..wire.operations import ContainerInfo, Health
from ..wire.run import Process, RunRequest
from ..wire.values import Image, Mount, Port
from . import network_views

NEVER = "0001-01-01T00:00:00Z"
# Of the fields that a container was created with, these are shown as they came. The others have the image's merged in.
READ_BACK = ("AttachStdin", "AttachStdout", "AttachStderr", "Cmd", "Entrypoint", "Image", "NetworkDisabled")
FILTERS = ("id", "name", "label", "status", "exited", "health", "ancestor", "network", "volume")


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
    return moment.replace("+00:00", "Z") or NEVER


def status(container: ContainerInfo) -> str:
    if container.state == "created":
        return "Created"
    if container.state in ("exited", "restarting"):
        return f"{container.state.capitalize()} ({container.status}) {since(seconds(container.ended))} ago"
    text = f"Up {since(seconds(container.started))}"
    if container.state == "paused":
        return f"{text} (Paused)"
    if container.health:
        return f"{text} ({container.health.status.replace('starting', 'health: starting')})"
    return text


def moment(text: str) -> float:
    """Reads seconds since 1970, a date, or how long ago."""
    with contextlib.suppress(ValueError):
        return float(text)
    with contextlib.suppress(ValueError):
        return seconds(text.replace("Z", "+00:00"))
    return time.time() - parse_duration(text, "the filter until") / settings.SECOND


def matches(container: ContainerInfo, filters: Filters) -> bool:
    image = container.plan.image
    tests: dict[str, Callable[[str], bool]] = {
        "id": container.id.startswith,
        "name": lambda text: has_name(text, container.name, f"/{container.name}"),
        "until": lambda text: seconds(container.created) < moment(text),
        "volume": lambda text: any(text in (mount.volume, mount.target) for mount in container.plan.mounts),
        "network": lambda text: any(text in (link.endpoint.network, link.network_id) for link in container.links),
        "status": lambda text: text == container.state,
        "health": lambda text: text == (container.health.status if container.health else "none"),
        "exited": lambda text: container.state == "exited" and text == str(container.status),
        "ancestor": lambda text: _is_of_image(text, image),
    }
    return passes(filters, container.metadata.labels, tests)


def _is_of_image(name: str, image: Image) -> bool:
    return image_name(name) == image_name(image.name) or (references.is_id(name) and name in image.id)


def memory_limit(container: ContainerInfo) -> int:
    return container.plan.memory_limit or container.plan.allocation.memory or kernel.node_memory()


def _health(health: Health) -> dict[str, Any]:
    log = [
        {"Start": _stamp(each.started), "End": _stamp(each.ended), "ExitCode": each.status, "Output": each.output}
        for each in health.probes
    ]
    return {"Status": health.status, "FailingStreak": health.failures, "Log": log}


def _state(container: ContainerInfo) -> dict[str, Any]:
    return {
        "Status": container.state,
        "Running": container.running or container.state == "restarting",
        "Paused": container.state == "paused",
        "Restarting": container.state == "restarting",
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


def _asked(process: Process) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the Config and the HostConfig that a client of the API has set."""
    config = json.loads(process.asked or "{}")
    host = config.pop("HostConfig", None) or {}
    return config, {key: value for key, value in host.items() if value not in (None, "")}


def console_size(process: Process) -> tuple[int, int]:
    match _asked(process)[1].get("ConsoleSize"):
        case [int(rows), int(columns)] if 0 < min(rows, columns) <= max(rows, columns) < 2**15:
            return rows, columns
    return 0, 0


def _config(container: ContainerInfo, request: RunRequest, process: Process) -> dict[str, Any]:
    plan = container.plan
    image = container.plan.image
    env = process.env | {name: value for name, value in image.env.items() if name not in process.env}
    keeps_entrypoint = process.entrypoint is None
    check = settings.merged_check(container.metadata.health_check, image.health_check)
    asked = _asked(process)[0]
    unset = [text for text in asked.get("Env") or () if "=" not in text]
    volumes = [*image.volumes, *(asked.get("Volumes") or ())]
    config: dict[str, Any] = {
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
        "Env": [*(f"{name}={value}" for name, value in env.items()), *unset],
        "Cmd": process.arguments or (image.command if keeps_entrypoint else None) or None,
        "Healthcheck": settings.health_settings(check) or None,
        "Image": image_name(image.name),
        "Volumes": {path: {} for path in volumes} or None,
        "WorkingDir": (request.workdir or image.workdir) if request.front_end == "docker" else plan.workdir,
        "Entrypoint": (image.entrypoint if keeps_entrypoint else [*filter(None, [process.entrypoint])]) or None,
        "Labels": container.metadata.labels,
        "StopTimeout": container.metadata.stop_seconds,
        "StopSignal": asked.get("StopSignal") or image.stop_signal,
    }
    if asked.get("Entrypoint"):
        config["Cmd"] = None
    return config | {key: asked[key] for key in READ_BACK if asked.get(key) not in (None, [], "")}


def _mount(mount: Mount) -> dict[str, Any]:
    propagation = "rslave" if mount.follows_host else "rprivate"
    return {
        "Type": mount.kind,
        "Source": mount.source,
        "Destination": mount.target,
        "RW": not mount.read_only,
        "Mode": "ro" if mount.read_only else "",
        "Propagation": propagation if mount.kind == "bind" else "",
        "Name": mount.volume,
        "Driver": "local" if mount.volume else "",
    }


def _mounts(container: ContainerInfo) -> list[dict[str, Any]]:
    return [_mount(mount) for mount in container.plan.mounts if mount.kind in ("bind", "volume", "tmpfs")]


def summary(container: ContainerInfo) -> dict[str, Any]:
    """Returns its entry in the API's list."""
    ports = [
        {"IP": port.address or "0.0.0.0", "PrivatePort": port.inside, "PublicPort": port.outside, "Type": "tcp"}
        for port in container.ports
    ]
    return {
        "Id": container.id,
        "Names": [f"/{container.name}"],
        "Image": image_name(container.plan.image.name),
        "ImageID": container.plan.image.id,
        "Command": command_line(container),
        "Created": int(seconds(container.created)),
        "Ports": ports,
        "Labels": container.metadata.labels,
        "State": container.state,
        "Status": status(container),
        "HostConfig": {"NetworkMode": container.plan.network},
        "NetworkSettings": {"Networks": network_views.endpoints(container)},
        "Mounts": _mounts(container),
    }


def image_settings(container: ContainerInfo) -> dict[str, Any]:
    """Returns those of its settings that Docker gives an image which is committed from it."""
    config = inspection(container)["Config"]
    names = ("User", "WorkingDir", "StopSignal", "Healthcheck", "Labels", "ExposedPorts", "Volumes", "Env")
    return {name: config[name] for name in (*names, "Entrypoint", "Cmd")}


def inspection(container: ContainerInfo) -> dict[str, Any]:
    assert container.settings
    plan = container.plan
    metadata = container.metadata
    request = container.settings.request
    process = container.settings.process
    path, *arguments = _argv(container)
    asked = _asked(process)[1]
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
            "Runtime": "runc",
            "ReadonlyRootfs": plan.read_only,
            "ShmSize": plan.shm_size,
            "Memory": plan.memory_limit or plan.allocation.memory,
            "NanoCpus": request.cpus * 10**9,
            "PidsLimit": request.pids_limit or None,
            "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
            "ExtraHosts": [":".join(entry) for entry in request.extra_hosts] or None,
            "CpusetCpus": plan.allocation.cpus,
        }
        | asked
        | {"LogConfig": {"Type": plan.log_driver, "Config": asked.get("LogConfig", {}).get("Config") or {}}},
        "Mounts": _mounts(container),
        "Config": _config(container, request, process),
        "NetworkSettings": network_views.settings(container, request),
        "Slurm": {"Job": plan.allocation.job, "Step": plan.allocation.step, "Gpus": [gpu.uuid for gpu in plan.gpus]},
    }
