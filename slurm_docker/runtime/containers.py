"""Turns a plan into Docker's terms, and makes Docker's calls on containers."""

import contextlib
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import docker

from ..common.errors import SdockerError
from ..common.streams import CHUNK, as_file
from ..devices.cdi import KIND
from ..plan.model import Plan
from ..wire.values import Mount
from .api import Engine, Refused, Watch

# The limits that Docker's defaults could hold below the task's. The shim lowers all of them exactly.
RAISED_LIMITS = {
    "core": 4,
    "nproc": 6,
    "nofile": 7,
    "memlock": 8,
    "sigpending": 11,
    "msgqueue": 12,
    "nice": 13,
    "rtprio": 14,
}
# Docker's own default is no limit, on a disk that has no quotas.
LOG_OPTIONS = {"json-file": {"max-size": "100m"}}
GO_DEVICE_OR_PIPE = 1 << 26 | 1 << 25
# Docker refuses less.
MIN_MEMORY = 16 * 1024 * 1024


def _tmpfs(mount: Mount, plan: Plan) -> str:
    mode = 0o700 if mount.kind == "scratch" else mount.mode
    options = ["noexec" if mount.no_exec else "exec", "ro" if mount.read_only else "rw", f"mode={mode:o}"]
    options += [f"uid={plan.identity.uid}", f"gid={plan.identity.gid}"] + [f"size={mount.size}"] * bool(mount.size)
    return ",".join(options)


def _bind(mount: Mount) -> dict[str, Any]:
    options = {"BindOptions": {"Propagation": "rslave"}} if mount.follows_host else {}
    return {"Type": "bind", "Source": mount.source, "Target": mount.target, "ReadOnly": mount.read_only, **options}


def _device_requests(plan: Plan) -> list[dict[str, Any]]:
    uuids = [gpu.uuid for gpu in plan.gpus]
    names = [f"{KIND}={uuid}" for uuid in uuids if plan.driver.route == "cdi"]
    names += [device.name for device in plan.devices if device.by_cdi]
    requests: list[dict[str, Any]] = [{"Driver": "cdi", "DeviceIDs": names}] if names else []
    if plan.driver.route == "hook":
        capabilities = ["gpu", *filter("ngx".__ne__, plan.engine_env["NVIDIA_DRIVER_CAPABILITIES"].split(","))]
        requests.append({"Driver": "nvidia", "DeviceIDs": uuids, "Capabilities": [capabilities]})
    return requests


def _limits(plan: Plan) -> dict[str, Any]:
    allocation = plan.allocation
    memory = allocation.memory and max(allocation.memory, MIN_MEMORY)
    limits = {name: plan.hard_limits[number] for name, number in RAISED_LIMITS.items()}
    limits["nofile"] = max(limits["nofile"], 1024)  # runc needs some itself.
    return {
        "CpusetCpus": allocation.cpus,
        "CpusetMems": allocation.memory_nodes,
        "Memory": memory,
        "MemorySwap": memory and (max(allocation.memory_and_swap, memory) if allocation.memory_and_swap else -1),
        "Ulimits": [{"Name": name, "Soft": limit, "Hard": limit} for name, limit in limits.items()],
    }


def _namespaces(plan: Plan) -> dict[str, Any]:
    first_port = "0" if plan.low_ports else "1024"
    return {
        "UsernsMode": "host",
        "CgroupnsMode": "host",
        "UTSMode": "" if plan.hostname else "host",
        "ExtraHosts": [f"{name}:{address}" for name, address in plan.extra_hosts],
        "NetworkMode": plan.network,
        # Docker opens the low ports to all, and through NAT they would pass for root's with an NFS server.
        "Sysctls": {} if plan.network == "host" else {"net.ipv4.ip_unprivileged_port_start": first_port},
        "IpcMode": "host" if plan.host_ipc else "private",
        "PidMode": "host" if plan.host_pid else "",
        "ShmSize": plan.shm_size,
    }


def configuration(plan: Plan, runtime: str, entrypoint: list[str], mounts: Sequence[Mount]) -> dict[str, Any]:
    """`mounts` are the ones that Docker is to make, which in site mode are never a user's."""
    user = plan.identity
    # Docker's seccomp filter allows some calls that need no privilege only with these in the bounding set: those for
    # NUMA, for reaching another rank's memory and descriptors, and for user namespaces.
    bounding = ["SYS_NICE", "SYS_PTRACE", *["SYS_ADMIN"] * plan.root]
    return {
        "Image": plan.image.files,
        "Hostname": plan.hostname,
        "Entrypoint": entrypoint,
        "Cmd": [],
        "User": f"{user.uid}:{user.gid}",
        "Env": [f"{name}={value}" for name, value in plan.engine_env.items()],
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGTERM",
        "Labels": {"sdocker.job": str(plan.allocation.job), "sdocker.user": user.name},
        "HostConfig": {
            "Runtime": runtime,
            "Init": False,
            "GroupAdd": [str(gid) for gid in user.groups],
            "CapDrop": ["ALL"],
            # No process gains them.
            "CapAdd": bounding,
            "SecurityOpt": ["no-new-privileges"],
            **_namespaces(plan),
            **_limits(plan),
            "LogConfig": {"Type": plan.log_driver, "Config": LOG_OPTIONS.get(plan.log_driver, {})},
            "Devices": [{"PathOnHost": d, "PathInContainer": d, "CgroupPermissions": "rw"} for d in plan.device_files],
            "DeviceRequests": _device_requests(plan),
            "Mounts": [_bind(mount) for mount in mounts if mount.kind == "bind"],
            "Tmpfs": {mount.target: _tmpfs(mount, plan) for mount in mounts if mount.kind in ("tmpfs", "scratch")},
        },
    }


def _is_special(client: Any, name: str, path: str) -> bool:
    response = client.head(
        f"{client.base_url}/v{client.api_version}/containers/{name}/archive",
        params={"path": path},
        timeout=client.timeout,
    )
    if not response.ok:
        return False
    status = docker.utils.decode_json_header(response.headers["X-Docker-Container-Path-Stat"])
    # Docker has resolved the whole chain of links already.
    if status["linkTarget"] not in ("", path):
        return _is_special(client, name, status["linkTarget"])
    return bool(status["mode"] & GO_DEVICE_OR_PIPE)


def start(engine: Engine, name: str, config: dict[str, Any], unknown_image: bool) -> int:
    """Returns the pid of the container's first process, or 0 if it has ended already."""
    with engine.call() as client:
        client.create_container_from_config(config, name)
        # Docker opens these as root. On a FIFO it would hang for good, with a container that can't be removed.
        for path in ("/etc/passwd", "/etc/group") * unknown_image:
            if _is_special(client, name, path):
                raise SdockerError(f"the image's {path} is not a regular file", "rebuild the image")
        client.start(name)
        return int(client.inspect_container(name)["State"]["Pid"])


def exit_status(engine: Engine, name: str) -> int | None:
    """Of a container whose first process has ended. Docker learns of that a moment later than we do."""
    try:
        with engine.quick_call() as client:
            return int(client.wait(name, timeout=client.timeout)["StatusCode"])
    except Refused:
        return None


def remove(engine: Engine, name: str) -> None:
    """Returns once the container is gone, whoever removed it."""
    deadline = time.monotonic() + engine.config.timeout_seconds
    while True:
        try:
            with engine.call() as client:
                client.remove_container(name, v=True, force=True)
            return
        except Refused as error:
            if error.status == 404:
                return
            if error.status != 409 or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def names(engine: Engine) -> list[str]:
    """Labels only narrow the search: an image can carry any label, but it can't choose a container's name."""
    with engine.quick_call() as client:
        found = client.containers(all=True, filters={"label": "sdocker.job"})
    return [name.lstrip("/") for container in found for name in container["Names"] or []]


def commit(engine: Engine, name: str, image: str) -> None:
    repository, version = image.rsplit(":", 1)
    wanted = {"container": name, "repo": repository, "tag": version, "pause": "0"}
    with engine.memory.transfers.one(), engine.stream("POST", "/commit", params=wanted):
        pass


@contextlib.contextmanager
def files_of_image(engine: Engine, image_id: str, name: str) -> Iterator[Iterator[bytes]]:
    """An archive, read from a container of this name that never starts.

    Not by Docker's export, which in 26.1 leaves the container's layer mounted for good.
    """
    with engine.call() as client:
        # Docker would fill each of the image's volumes.
        covers = dict.fromkeys((client.inspect_image(image_id).get("Config") or {}).get("Volumes") or [], "")
        config = {"Image": image_id, "Entrypoint": ["none"], "Labels": {"sdocker.job": ""}}
        client.create_container_from_config(config | {"HostConfig": {"NetworkMode": "none", "Tmpfs": covers}}, name)
    try:
        with engine.stream("GET", f"/containers/{name}/archive", params={"path": "/"}) as response:
            yield response.iter_content(CHUNK)
    finally:
        remove(engine, name)


class LogWindow(NamedTuple):
    """The times are nanoseconds since 1970, with 0 for no bound. A negative `tail` is all."""

    follow: bool
    tail: int
    since: int
    until: int


def logs(engine: Engine, name: str, window: LogWindow, watch: Watch) -> Iterator[tuple[int, bytes, bytes]]:
    """Yields the stream's number, the time as Docker prints it, and the bytes."""
    wanted = {"stdout": 1, "stderr": 1, "timestamps": 1, "follow": int(window.follow), "tail": window.tail}
    bounds = {"since": window.since, "until": window.until}
    times = {key: f"{value // 10**9}.{value % 10**9:09}" for key, value in bounds.items() if value > 0}
    with engine.stream("GET", f"/containers/{name}/logs", watch=watch, params=wanted | times) as response:
        frames = as_file(response.iter_content(None))
        while len(head := frames.read(8)) == 8:
            stream, size = struct.unpack(">BxxxI", head)
            if stream > 2:
                raise Refused(500, frames.read(size).decode(errors="replace").strip())
            stamp, _, data = frames.read(size).partition(b" ")
            yield stream, stamp, data


def images_in_use(engine: Engine) -> set[str]:
    """By any container, sdocker's or not."""
    with engine.call() as client:
        return {container["ImageID"] for container in client.containers(all=True)}
