"""The values of the flags that take a part of what the task has: CPUs and devices."""

import math
import os
import re
from collections.abc import Sequence

from ..common import delegation
from ..common.errors import SdockerError, tell
from ..common.units import parse_ranges
from ..wire.run import GpuChoice


def cpu_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+", text):
        raise SdockerError(f"--cpus {text}: not a number of CPUs", "write 2, or 0.5")
    count = math.ceil(float(text))
    own = len(os.sched_getaffinity(delegation.pid()))
    if count > own:
        tell(f"warning: --cpus {text} is more than the task's {own}; ask Slurm for more with --cpus-per-task")
    return count


def cpuset(text: str) -> tuple[int, ...]:
    own = os.sched_getaffinity(delegation.pid())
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
    """Returns the device files and CDI names, and the choice of GPUs that the GPU makers' CDI names make."""
    paths = []
    gpus = []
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
