"""Prints a plan. The JSON form is public, so it is spelled out here and does not follow the model."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from ..common.units import show_size
from ..images import places
from ..images.index import Stores
from ..plan import command
from ..rootfs import sources
from ..task.run import ContainerSpec, backend, with_rank_zero
from ..wire import config, user_config
from ..wire.run import Description
from ..wire.values import Gpu, Mount
from .values import LIMITS

KINDS = {"scratch": "a temporary directory"}
# What the JSON form calls the places that a mount, a variable or the store can come from.
ORIGINS = {"user": "command line", "site": "policy", "default": "default", "launcher": "default"}
CONFIG = "config"


def describe_gpu(gpu: Gpu) -> dict[str, Any]:
    return {"slurm_index": gpu.slurm_index, "minor": gpu.minor, "pci": gpu.pci, "uuid": gpu.uuid, "name": gpu.name}


def _store() -> dict[str, str]:
    policy = config.read()
    namers = {
        "SDOCKER_STORE": os.environ.get("SDOCKER_STORE"),
        CONFIG: user_config.read().stores.user,
        ORIGINS["site"]: policy.stores.user,
    }
    origin = next(filter(namers.get, namers), "default")
    return {"path": Stores(places.of_node(policy)).own.path, "origin": origin}


def _describe_mount(mount: Mount, run: ContainerSpec) -> dict[str, Any]:
    is_configured = mount.origin == "user" and mount.target in run.configured
    return {
        "type": "image" if mount.image_path else mount.kind,
        "source": mount.source or None,
        "target": mount.target,
        "read_only": mount.read_only,
        "origin": CONFIG if is_configured else ORIGINS[mount.origin],
    }


def _variables_origins(run: ContainerSpec, plan: Description, env: Mapping[str, str]) -> dict[str, str]:
    """Returns the origins of those that a person has set, and that nothing has overridden."""
    origins = {name: ORIGINS["site"] for name, value in plan.site_env.items() if env.get(name) == value}
    for name in run.command.env:
        if name in env:
            origins[name] = CONFIG if name in run.configured else ORIGINS["user"]
    return origins


def _note(origin: str) -> str:
    """Returns the words that end a line of the text form."""
    return {CONFIG: f" (from {user_config.path()})", ORIGINS["site"]: f" (from {config.PATH})"}.get(origin, "")


def _mount_line(mount: Mapping[str, Any]) -> str:
    line = f"{mount['source'] or KINDS.get(mount['type'], mount['type'])} at {mount['target']}"
    if mount["read_only"]:
        line += ", read-only"
    return line + _note(mount["origin"])


def _describe(run: ContainerSpec, plan: Description, mode: str, host: Mapping[str, str]) -> dict[str, Any]:
    user = plan.identity
    allocation = plan.allocation
    known = plan.image.id or run.command.arguments or run.command.entrypoint
    env = command.environment(run.command, plan, host)
    return {
        "version": 1,
        "mode": mode,
        "job": allocation.job,
        "step": allocation.step,
        "image": {"name": plan.image.name, "id": plan.image.id or None},
        "name": plan.name or None,
        "command": command.argv(run.command, plan) if known else [],
        "workdir": plan.workdir,
        "user": {"name": user.name, "uid": user.uid, "gid": user.gid, "groups": user.groups, "home": user.home},
        "appears_as": plan.account and {"name": plan.account.name, "uid": plan.account.uid, "gid": plan.account.gid},
        "gpus": [describe_gpu(gpu) for gpu in plan.gpus],
        "driver_route": plan.route,
        "devices": plan.device_files,
        "cpus": allocation.cpus or None,
        "memory": allocation.memory or None,
        "shm_size": plan.shm_size or None,
        "network": plan.network,
        "ipc": "host" if plan.host_ipc else "private",
        "pid": "host" if plan.host_pid else "private",
        "read_only": plan.read_only,
        "mounts": [
            _describe_mount(mount, run)
            for mount in plan.mounts
            if mount.kind != "directory" and not sources.is_left_out(mount)
        ],
        "ulimits": {LIMITS[number]: limits for number, *limits in run.process.ulimits},
        "env": env,
        "env_origins": _variables_origins(run, plan, env),
        "store": None if mode == "direct" else _store(),
        "warnings": plan.warnings,
    }


def _root_line(plan: Mapping[str, Any]) -> str:
    if plan["read_only"]:
        return "read-only"
    return "writable until the container is removed" if plan["mode"] == "site" else "as the image's modes allow"


def _lines(plan: dict[str, Any]) -> list[tuple[str, str]]:
    user = plan["user"]
    shown = plan["appears_as"]
    store = plan["store"]
    return [
        ("mode", f"{plan['mode']}, in step {plan['job']}.{plan['step']}"),
        ("image", f"{plan['image']['name']} ({(plan['image']['id'] or 'not pulled yet')[:19]})"),
        ("command", shlex.join(plan["command"])),
        ("workdir", plan["workdir"]),
        ("user", f"{user['name']} ({user['uid']}:{user['gid']}), groups {','.join(map(str, user['groups']))}"),
        *([("inside", f"{shown['name']} ({shown['uid']}:{shown['gid']})")] if shown else []),
        *([("gpu", f"{gpu['uuid']} at {gpu['pci']}") for gpu in plan["gpus"]] or [("gpu", "none")]),
        ("driver", plan["driver_route"]),
        ("devices", " ".join(plan["devices"]) or "none"),
        ("cpuset", plan["cpus"] or "all"),
        ("memory", show_size(plan["memory"]) if plan["memory"] else "no limit"),
        ("/dev/shm", show_size(plan["shm_size"]) if plan["shm_size"] else "the task's"),
        ("sharing", f"network {plan['network']}, ipc {plan['ipc']}, pid {plan['pid']}"),
        ("root", _root_line(plan)),
        *([("store", store["path"] + _note(store["origin"]))] if store else []),
        *(("mount", _mount_line(mount)) for mount in plan["mounts"]),
        *(("ulimit", f"{name}={soft}:{hard}") for name, (soft, hard) in plan["ulimits"].items()),
        *(("env", f"{name}={plan['env'][name]}{_note(origin)}") for name, origin in plan["env_origins"].items()),
        ("env", f"{len(plan['env'])} variables in all; --json lists them"),
        *(("warning", warning) for warning in plan["warnings"]),
    ]


def show(run: ContainerSpec, host: Mapping[str, str], as_json: bool) -> None:
    node = backend(need="any")
    plan = _describe(with_rank_zero(run, host), node.plan(run.request), node.mode, host)
    text = json.dumps(plan, indent=2) if as_json else "\n".join(f"{key:9} {value}" for key, value in _lines(plan))
    sys.stdout.buffer.write(os.fsencode(f"{text}\n"))
    sys.stdout.flush()
