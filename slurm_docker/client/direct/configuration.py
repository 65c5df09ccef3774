"""A plan in Docker's terms. In direct mode Docker starts the image itself, with its mounts, devices and limits."""

from collections.abc import Sequence
from typing import Any

from ...devices.cdi import KIND
from ...plan.model import Plan
from ...plan.requirements import SWITCH
from ...runtime import shapes
from ...wire.config import Config
from ...wire.values import Mount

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


def _tmpfs(mount: Mount, plan: Plan) -> str:
    mode = 0o700 if mount.kind == "scratch" else mount.mode
    options = ["noexec" if mount.no_exec else "exec", "ro" if mount.read_only else "rw", f"mode={mode:o}"]
    options += [f"uid={plan.identity.uid}", f"gid={plan.identity.gid}"] + [f"size={mount.size}"] * bool(mount.size)
    return ",".join(options)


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


def make(config: Config, plan: Plan, entrypoint: list[str], mounts: Sequence[Mount]) -> dict[str, Any]:
    user, blank = plan.identity, shapes.configuration(shapes.of_plan(config, plan), entrypoint, mounts)
    # The planner has checked the image's requirements already, in the same way for every route.
    env = plan.engine_env | {SWITCH: "1"}
    return blank | {
        "Image": plan.image.files,
        "User": f"{user.uid}:{user.gid}",
        "Env": [f"{name}={value}" for name, value in env.items()],
        "Labels": {"sdocker.job": str(plan.allocation.job), "sdocker.user": user.name},
        "HostConfig": {
            **blank["HostConfig"],
            **_limits(plan),
            "AutoRemove": True,
            "GroupAdd": [str(gid) for gid in user.groups],
            "ShmSize": plan.shm_size,
            "Devices": [{"PathOnHost": d, "PathInContainer": d, "CgroupPermissions": "rw"} for d in plan.device_files],
            "DeviceRequests": _device_requests(plan),
            "Tmpfs": {mount.target: _tmpfs(mount, plan) for mount in mounts if mount.kind in ("tmpfs", "scratch")},
        },
    }
