"""Holds the engine's containers to --cpus and --memory. A rootless Docker notes them, but has no cgroups to set."""

import collections
import contextlib
import math
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

from ..common.units import parse_ranges

# The kernel's default for --cpu-period, in microseconds.
PERIOD = 100_000


def choose_cpus(settings: Mapping[str, Any], allowed: Set[int], taken: Iterable[int]) -> list[int]:
    """Returns the CPUs that the fewest containers have, or none if Docker's HostConfig has no limit."""
    named = set(parse_ranges(settings.get("CpusetCpus") or ""))
    if named and not named & allowed:
        raise ValueError(f"--cpuset-cpus names none of this job's CPUs, which are {sorted(allowed)}")
    quota = max(settings.get("CpuQuota") or 0, 0) / (settings.get("CpuPeriod") or PERIOD)
    count = math.ceil((settings.get("NanoCpus") or 0) / 10**9 or quota)
    if not count and not named:
        return []
    load = collections.Counter(taken)
    return sorted(sorted(named & allowed or allowed), key=load.__getitem__)[: count or None]


def cpus_of(directory: str) -> list[int]:
    with contextlib.suppress(FileNotFoundError), open(f"{directory}/cpus") as file:
        return sorted(parse_ranges(file.read()))
    return []


def impose(data: str, name: str, shim: int, settings: Mapping[str, Any], running: Iterable[str]) -> None:
    """Notes a starting container's limits. scripts.RUNC binds it to the CPUs, and the keeper watches its memory."""
    top = f"{data}/docker/containers"
    taken = [cpu for other in running if other != name for cpu in cpus_of(f"{top}/{other}")]
    cpus = choose_cpus(settings, os.sched_getaffinity(0), taken)
    with open(f"{top}/{name}/cpus", "w") as file:
        file.write(",".join(map(str, cpus)))
    if settings.get("Memory"):
        keeper = os.open(f"{data}/limits", os.O_WRONLY | os.O_NONBLOCK)
        os.write(keeper, f"{name} {shim} {settings['Memory']}\n".encode())
        os.close(keeper)


def bind_exec(directory: str, process: dict[str, Any]) -> None:
    """An old runc passes its own CPUs on, and our parent is about to become it. A new one has a setting."""
    if cpus := cpus_of(directory):
        os.sched_setaffinity(os.getppid(), cpus)
        process["execCPUAffinity"] = {"final": ",".join(map(str, cpus))}
