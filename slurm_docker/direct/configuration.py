"""A plan in Docker's terms. In direct mode Docker starts the image itself, with its mounts, devices and limits."""

from collections.abc import Sequence
from typing import Any

from ..devices.cdi import KIND
from ..plan.model import Plan
from ..plan.requirements import SWITCH
from ..wire.config import Config
from ..wire.values import Mount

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
# Docker refuses less.
MIN_MEMORY = 16 * 1024 * 1024
# Docker's own default is no limit, on a disk that has no quotas.
LOG_OPTIONS = {"json-file": {"max-size": "100m"}}


def _bind(mount: Mount) -> dict[str, Any]:
    options = {"BindOptions": {"Propagation": "rslave"}} if mount.follows_host else {}
    return {"Type": "bind", "Source": mount.source, "Target": mount.target, "ReadOnly": mount.read_only, **options}


def _tmpfs(mount: Mount, plan: Plan) -> str:
    mode = 0o700 if mount.kind == "scratch" else mount.mode
    options = ["noexec" if mount.no_exec else "exec", "ro" if mount.read_only else "rw", f"mode={mode:o}"]
    options += [f"uid={plan.identity.uid}", f"gid={plan.identity.gid}"]
    if mount.size:
        options.append(f"size={mount.size}")
    return ",".join(options)


def _device_requests(plan: Plan) -> list[dict[str, Any]]:
    uuids = [gpu.uuid for gpu in plan.gpus]
    names = [f"{KIND}={uuid}" for uuid in uuids if plan.driver.route == "cdi"]
    names += [device.name for device in plan.devices if device.by_cdi]
    requests: list[dict[str, Any]] = [{"Driver": "cdi", "DeviceIDs": names}] if names else []
    if plan.driver.route == "hook":
        asked = plan.engine_env["NVIDIA_DRIVER_CAPABILITIES"].split(",")
        capabilities = ["gpu", *(name for name in asked if name != "ngx")]
        requests.append({"Driver": "nvidia", "DeviceIDs": uuids, "Capabilities": [capabilities]})
    return requests


def _memory(plan: Plan) -> dict[str, int]:
    """Returns the step's limit, or that of --memory if it is lower. The latter allows no swap."""
    step = plan.allocation
    if plan.memory_limit and (not step.memory or plan.memory_limit <= step.memory):
        memory = max(plan.memory_limit, MIN_MEMORY)
        return {"Memory": memory, "MemorySwap": memory}
    if not step.memory:
        return {}
    memory = max(step.memory, MIN_MEMORY)
    return {"Memory": memory, "MemorySwap": max(step.memory_and_swap, memory) if step.memory_and_swap else -1}


def _limits(plan: Plan) -> dict[str, Any]:
    limits = {name: plan.hard_limits[number] for name, number in RAISED_LIMITS.items()}
    limits["nofile"] = max(limits["nofile"], 1024)  # runc needs some itself.
    return {
        "CpusetCpus": plan.allocation.cpus,
        "CpusetMems": plan.allocation.memory_nodes,
        **_memory(plan),
        "Ulimits": [{"Name": name, "Soft": limit, "Hard": limit} for name, limit in limits.items()],
    }


def _confinement(plan: Plan) -> dict[str, Any]:
    if plan.is_sandbox and not plan.is_filtered:
        return {"SecurityOpt": ["no-new-privileges", "seccomp=unconfined"]}
    if not plan.is_filtered:
        lifted = ["seccomp=unconfined", "apparmor=unconfined", "label=disable"]
        return {"SecurityOpt": ["no-new-privileges", *lifted], "MaskedPaths": [], "ReadonlyPaths": []}
    # Docker's seccomp filter allows some calls that need no privilege only with these in the bounding set: those for
    # NUMA, for reaching another rank's memory and descriptors, and for user namespaces.
    bounding = ["SYS_NICE", "SYS_PTRACE"]
    if plan.account:
        bounding.append("SYS_ADMIN")
    return {"CapAdd": bounding, "SecurityOpt": ["no-new-privileges"]}


def _namespaces(config: Config, plan: Plan) -> dict[str, Any]:
    first_port = "0" if plan.network == "none" or config.networks.low_ports else "1024"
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
    }


def make(config: Config, plan: Plan, entrypoint: list[str], mounts: Sequence[Mount], workdir: str) -> dict[str, Any]:
    user = plan.identity
    # The planner has checked the image's requirements already, in the same way for every route.
    env = plan.engine_env | {SWITCH: "1"}
    return {
        "Image": plan.image.files,
        "Hostname": plan.hostname,
        "Entrypoint": entrypoint,
        "Cmd": [],
        "WorkingDir": workdir,
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGTERM",
        "User": f"{user.uid}:{user.gid}",
        "Env": [f"{name}={value}" for name, value in env.items()],
        "Labels": {"sdocker.job": str(plan.allocation.job), "sdocker.user": user.name},
        "HostConfig": {
            **_confinement(plan),
            **_namespaces(config, plan),
            **_limits(plan),
            "Runtime": config.docker.runtime,
            "Init": False,
            "CapDrop": ["ALL"],
            "AutoRemove": True,
            "ReadonlyRootfs": plan.read_only,
            "GroupAdd": [str(gid) for gid in user.groups],
            "ShmSize": plan.shm_size,
            "LogConfig": {"Type": plan.log_driver, "Config": LOG_OPTIONS.get(plan.log_driver, {})},
            "Devices": [{"PathOnHost": d, "PathInContainer": d, "CgroupPermissions": "rw"} for d in plan.device_files],
            "DeviceRequests": _device_requests(plan),
            "Mounts": [_bind(mount) for mount in mounts if mount.kind == "bind"],
            "Tmpfs": {mount.target: _tmpfs(mount, plan) for mount in mounts if mount.kind in ("tmpfs", "scratch")},
        },
    }
