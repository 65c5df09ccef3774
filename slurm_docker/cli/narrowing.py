"""The values of the flags that take a part of what the task has: CPUs, devices and ports."""

import math
import os
import re
from collections.abc import Sequence

from ..common.errors import SdockerError, tell
from ..common.units import parse_ranges
from ..wire.run import GpuChoice
from ..wire.values import Port

MAX_PORTS = 256
PORTS = r"([0-9]{1,5}(?:-[0-9]{1,5})?)"
PUBLISH = rf"(?:(?:([0-9]+(?:\.[0-9]+){{3}})?|\[([0-9a-fA-F:]+)\]):(?=.*:))?(?:{PORTS}?:)?{PORTS}(?:/(\w+))?"


def cpu_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+", text):
        raise SdockerError(f"--cpus {text}: not a number of CPUs", "write 2, or 0.5")
    count, own = math.ceil(float(text)), len(os.sched_getaffinity(0))
    if count > own:
        tell(f"warning: --cpus {text} is more than the task's {own}; ask Slurm for more with --cpus-per-task")
    return count


def cpuset(text: str) -> tuple[int, ...]:
    own = os.sched_getaffinity(0)
    listed = ",".join(map(str, sorted(own)))
    try:
        asked = parse_ranges(text)
    except ValueError:
        raise SdockerError(f"--cpuset-cpus {text}: not a list of CPUs", "write 0-3, or 0,2") from None
    kept = tuple(cpu for cpu in asked if cpu in own)
    if asked and not kept:
        raise SdockerError(f"--cpuset-cpus {text} has none of the task's CPUs, {listed}", "leave it out, or use --cpus")
    if kept != asked:
        tell(f"warning: --cpuset-cpus {text} holds only as far as the task's CPUs go, which are {listed}")
    return kept


def devices(texts: Sequence[str]) -> tuple[tuple[str, ...], list[GpuChoice]]:
    """The device files and CDI names, and the choice of GPUs that the GPU makers' CDI names make."""
    paths, gpus = [], []
    for text in texts:
        source, *rest = text.split(":")
        is_as_on_host = rest in ([], ["rw"], ["rwm"], [source], [source, "rw"], [source, "rwm"])
        if text.startswith(("nvidia.com/gpu=", "amd.com/gpu=")):
            gpus.append(text.partition("=")[2])
        elif re.fullmatch(r"[\w.-]+/[\w.-]+=[\w.:-]+", text):
            paths.append(text)
        elif not f"{source}/".startswith("/dev/") or not is_as_on_host:
            raise SdockerError(f"--device {text} is not supported", "name a file in /dev, with no other path or mode")
        else:
            paths.append(os.path.normpath(source))
    choice = GpuChoice(f"--device gpu={','.join(gpus)}", names=None if "all" in gpus else tuple(gpus))
    return tuple(paths), [choice] if gpus else []


def resources(texts: Sequence[str]) -> tuple[tuple[str, str], ...]:
    pairs = [part.strip().partition("=") for text in texts for part in text.split(",")]
    for name, equals, value in pairs:
        if not (name and value):
            raise SdockerError(f"--generic-resource {name}{equals}{value}: not NAME=COUNT", "write gpu=2, or SSD=1")
    return tuple((name, value) for name, _, value in pairs)


def _pairs(outside_range: str | None, inside_range: str) -> list[tuple[int, int]]:
    """Each port of the node's, or 0 for any, with the container's."""
    inside = parse_ranges(inside_range)
    outside = parse_ranges(outside_range) if outside_range else (0,) * len(inside)
    if min(inside) < 1 or max(*inside, *outside) > 65535:
        raise ValueError
    return list(zip(outside, inside, strict=True))


def _ports(text: str) -> list[Port]:
    match = re.fullmatch(PUBLISH, text)
    try:
        if not match:
            raise ValueError
        pairs = _pairs(match[3], match[4])
    except ValueError:
        hint = "write 8888:8888; a port is at most 65535, and two ranges must be as long"
        raise SdockerError(f"-p {text}: not [IP:][PORT:]PORT", hint) from None
    if match[5] not in (None, "tcp"):
        raise SdockerError(
            f"-p {text}: only TCP can be published", "use --network host, where every port is the node's"
        )
    return [Port(match[1] or match[2] or "", *pair) for pair in pairs]


def ports(texts: Sequence[str], network: str) -> tuple[Port, ...]:
    wanted = tuple(dict.fromkeys(port for text in texts for port in _ports(text)))
    if len(wanted) > MAX_PORTS:
        raise SdockerError(f"-p names {len(wanted)} ports, and the limit is {MAX_PORTS}", "use --network host")
    if network == "host" and any(port.outside != port.inside or port.address for port in wanted):
        tell("warning: as in Docker, -p does nothing with --network host: the command listens on the node itself")
    return () if network == "host" else wanted
