"""Gives the engine's containers and BuildKit's steps the task's limits, proxies and names of hosts, as `run` does.

Each step that uses the engine records its own. `main` is called before runc, and edits what runc is about to read.
It runs for every container, so it imports little.
"""

import contextlib
import json
import os
import re
import resource
import sys
from collections.abc import Mapping, Set
from typing import Any

from . import limits, strays

PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
# A container is no rank and has a network of its own, so the variables of the step and of MPI would mislead it.
PASSED = ("SLURM_JOB_", "SLURM_ARRAY_", "OMP_NUM_THREADS")
LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
UNLIMITED = 2**64 - 1
BUILDKITS_SHM = "size=65536k"


def _limit(name: str) -> list[int]:
    values = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    return [UNLIMITED if value == resource.RLIM_INFINITY else value for value in values]


def _load(path: str) -> Any:
    with open(path, "rb") as file:
        return json.load(file)


def _save(path: str, value: object) -> None:
    partial = f"{path}.{os.urandom(4).hex()}"
    with open(partial, "w") as file:
        json.dump(value, file)
    os.rename(partial, path)


def record(data: str, subnet: str) -> None:
    """Notes this task's variables and limits in the engine's directory."""
    env = {name: value for name, value in os.environ.items() if name.lower() in PROXIES or name.startswith(PASSED)}
    _save(f"{data}/task.json", {"env": env, "limits": {name: _limit(name) for name in LIMITS}, "subnet": subnet})


def proxies(env: Mapping[str, str], gateway: str) -> dict[str, str]:
    """Returns the variables that name proxies. One on the node's localhost, as a tunnel is, is behind the gateway."""
    found = {name: value for name, value in env.items() if name.lower() in PROXIES}
    for name, value in found.items():
        if name.lower() != "no_proxy":
            found[name] = re.sub(r"(^|//|@)(localhost|127\.0\.0\.1)(?=[:/]|$)", rf"\g<1>{gateway}", value)
    return found


def _containers(data: str) -> dict[str, Any]:
    """Reads Docker's own records by their IDs. Its API would wait for the container that is being started."""
    found = {}
    for name in os.listdir(f"{data}/docker/containers"):
        with contextlib.suppress(FileNotFoundError):
            found[name] = _load(f"{data}/docker/containers/{name}/config.v2.json")
    return found


def _names(containers: Mapping[str, Any]) -> set[str]:
    """Returns the names by which containers reach each other."""
    names = set()
    for container in containers.values():
        names.add(container["Name"].lstrip("/"))
        for network in (container["NetworkSettings"]["Networks"] or {}).values():
            names.update((network or {}).get("Aliases") or ())
    return names


def variables(task: Mapping[str, Any], gateway: str, neighbours: Set[str], is_build: bool) -> dict[str, str]:
    """A build gets only the proxies, as its cache would not notice that another variable had changed."""
    env = proxies(task["env"], gateway)
    if any(name.lower() != "no_proxy" for name in env):
        direct = ["localhost", "127.0.0.1", "host.docker.internal", task["subnet"], *sorted(neighbours)]
        given = env.get("no_proxy") or env.get("NO_PROXY") or ""
        if given != "*":
            env["no_proxy"] = env["NO_PROXY"] = ",".join(filter(None, [given, *direct]))
    return env if is_build else task["env"] | env


def _add_variables(process: dict[str, Any], env: Mapping[str, str]) -> None:
    # Programs differ in the spelling of a proxy's variable that they prefer, so either one hides both.
    given = process.get("env") or []
    taken = {entry.partition("=")[0].lower() for entry in given}
    process["env"] = [*given, *(f"{name}={value}" for name, value in env.items() if name.lower() not in taken)]


def _add_limits(process: dict[str, Any], of_task: Mapping[str, list[int]]) -> None:
    given = {limit["type"]: limit for limit in process.get("rlimits") or ()}
    for name, (soft, hard) in of_task.items():
        # The engine can't raise a limit above its own.
        most = min(hard, _limit(name)[1])
        given.setdefault(f"RLIMIT_{name}", {"type": f"RLIMIT_{name}", "soft": min(soft, most), "hard": most})
    process["rlimits"] = [*given.values()]


def node_hosts(text: str, gateway: str, taken: Set[str]) -> str:
    """Returns the lines of the node's /etc/hosts that a container needs, without the names that are taken."""
    lines = []
    for line in text.splitlines():
        words = line.partition("#")[0].split()
        names = [name for name in words[1:] if name not in taken and not name.startswith("localhost")]
        # The engine's network has no IPv6.
        if names and ":" not in words[0]:
            address = gateway if words[0].startswith("127.") else words[0]
            lines.append(f"{address} {' '.join(names)}\n")
    return "".join(lines)


def _missing_hosts(path: str, gateway: str, taken: Set[str]) -> str:
    with open("/etc/hosts", errors="replace") as node, open(path, errors="replace") as own:
        return node_hosts(node.read(), gateway, {*taken, *own.read().split()})


def _is_health_check(process: Mapping[str, Any], container: Mapping[str, Any]) -> bool:
    test = (container.get("Config", {}).get("Healthcheck") or {}).get("Test") or []
    return len(test) > 1 and process["args"][1 - len(test) :] == test[1:]


def main() -> None:
    """Its arguments are the engine's directory, runc's parent, `--bundle` or `--process` with its value, and runc's."""
    data, parent, option, path, *words = sys.argv[1:]
    task = _load(f"{data}/task.json")
    docker = _load(f"{data}/config/docker/daemon.json")
    gateway = docker["host-gateway-ip"]
    containers = _containers(data)
    neighbours = _names(containers)
    container = containers.get(words[-1])
    directory = f"{data}/docker/containers/{words[-1]}"
    env = variables(task, gateway, neighbours, is_build=container is None)
    if option == "--process":
        process = _load(path)
        # A health check asks its own container, and BusyBox's wget would send even that to a proxy.
        if not _is_health_check(process, container or {}):
            _add_variables(process, env)
        strays.replace_in(process["user"])
        limits.bind_exec(directory, process)
        _save(path, process)
        return
    config = _load(f"{path}/config.json")
    _add_variables(config["process"], env)
    _add_limits(config["process"], task["limits"])
    strays.replace_in(config["process"]["user"])
    if container:
        running = [name for name, other in containers.items() if other["State"]["Running"]]
        try:
            limits.impose(data, words[-1], int(parent), _load(f"{directory}/hostconfig.json"), running)
        except ValueError as error:
            sys.exit(f"sdocker: {error}")
    for mount in config["mounts"]:
        if mount["destination"] == "/dev/shm" and BUILDKITS_SHM in mount["options"]:
            mount["options"].remove(BUILDKITS_SHM)
        # A file of the user's own that is mounted there is left alone.
        if mount["destination"] == "/etc/hosts" and mount["source"].startswith(os.path.realpath(f"{data}/docker")):
            lines = _missing_hosts(mount["source"], gateway, {*neighbours, config.get("hostname", "")})
            # Docker writes a container's file anew after this, so scripts.RUNC appends these at its start.
            target = f"{directory}/node-hosts" if container else mount["source"]
            with open(target, "w" if container else "a") as file:
                file.write(lines)
    _save(f"{path}/config.json", config)
