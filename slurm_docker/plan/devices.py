"""What --device and --generic-resource take of the task's devices. Neither can add one."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..common.errors import SdockerError
from ..common.units import is_within
from ..wire.run import GpuChoice, RunRequest
from ..wire.values import Selection
from . import gpus
from .model import Device

# These come with any container, with any GPU, or with graphics.
COMMON = re.compile(r"/dev(/nvidia(ctl|-uvm|-uvm-tools|-modeset)|/kfd|/null|/zero|/u?random)?")


class Chosen(NamedTuple):
    selection: Selection
    others: tuple[Device, ...]
    env: dict[str, str]


def _family(device: Device) -> str:
    """Returns the kind within which --device narrows.

    A node's cards for the fabric are alike, whether they are a GRES or not.
    """
    return "infiniband" if device.name.startswith("/dev/infiniband/uverbs") else device.kind


def _covers(path: str, files: Sequence[str]) -> bool:
    return any(is_within(file, path) for file in files)


def _not_the_tasks(path: str, selection: Selection, others: Sequence[Device]) -> SdockerError:
    own = [*(gpu.device for gpu in selection.gpus), *(each.name for each in others)]
    return SdockerError(
        f"the device {path[:200]} is not among this task's: {', '.join(dict.fromkeys(own)) or 'none'}",
        "leave it out to get them all; ask Slurm for more with --gres, or the admins for devices.files",
    )


def _at_path(path: str, selection: Selection, others: Sequence[Device]) -> tuple[list[str], list[Device]]:
    """Returns what one --device names: the UUIDs of GPUs, and other devices."""
    found_gpus = [gpu.uuid for gpu in selection.gpus if _covers(path, (*gpu.files, *gpu.drm))]
    found = [each for each in others if path in (each.name, f"{each.kind}=all") or _covers(path, each.files)]
    if not (found or found_gpus or (path == "/dev/dri" and selection.gpus)):
        raise _not_the_tasks(path, selection, others)
    return found_gpus, found


def _by_path(paths: Sequence[str], selection: Selection, others: Sequence[Device]) -> tuple[Selection, list[Device]]:
    named_gpus = []
    named = []
    for path in (path for path in paths if not COMMON.fullmatch(path)):
        found_gpus, found = _at_path(path, selection, others)
        named_gpus += found_gpus
        named += found
    if named_gpus:
        selection = gpus.narrow(selection, GpuChoice("--device", names=tuple(named_gpus)))
    kinds = {*map(_family, named)}
    return selection, [each for each in others if each in named or _family(each) not in kinds]


def _values_by_name(resources: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, value in resources:
        grouped.setdefault(name, []).append(value)
    return grouped


def _count(values: list[str]) -> int | None:
    return int(values[0]) if len(values) == 1 and re.fullmatch(r"[0-9]{1,18}", values[0]) else None


def _take_gpus(name: str, values: list[str], selection: Selection) -> tuple[Selection, str]:
    """Returns the GPUs that the container keeps, and the value of the resource's variable."""
    source = f"--generic-resource {name}={','.join(values)}"[:200]
    count = _count(values)
    names = tuple(values) if count is None and values != ["all"] else None
    selection = gpus.narrow(selection, GpuChoice(source, count, names))
    return selection, ",".join(gpu.uuid for gpu in selection.gpus)


def _take_others(
    name: str, values: list[str], others: Sequence[Device], amount: Callable[[str], int]
) -> tuple[list[Device], str]:
    """Returns the other devices that the container keeps, and the value of the resource's variable."""
    if (count := _count(values)) is None:
        raise SdockerError(f"--generic-resource {name}: only GPUs can be named", f"write one count, as in {name}=1")
    own = [each for each in others if each.kind == name.lower()]
    if count > (available := len(own) or amount(name.lower())):
        raise SdockerError(
            f"--generic-resource {name}={values[0]} asks for more than this task's {available}",
            f"ask Slurm for it: srun --gres={name.lower()}:{values[0]} ...",
        )
    text = ",".join(each.name for each in own[:count]) if own else str(count)
    return [each for each in others if each not in own[count:]], text


def choose(request: RunRequest, selection: Selection, others: Sequence[Device], amount: Callable[[str], int]) -> Chosen:
    """`amount` tells how much the job has of a GRES that has no files."""
    selection, others = _by_path(request.devices, selection, others)
    env: dict[str, str] = {}
    for name, values in _values_by_name(request.resources).items():
        if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
            raise SdockerError(f"--generic-resource: {name[:80]!r} is not a name", "write gpu=2, or SSD=1")
        if "gpu" in re.split("[-_]", name.lower()) and not any(each.kind == name.lower() for each in others):
            selection, text = _take_gpus(name, values, selection)
        else:
            others, text = _take_others(name, values, others, amount)
        # Swarm keeps a hyphen, and a shell then drops the variable.
        env |= {f"DOCKER_RESOURCE_{spelling}": text for spelling in (name.upper(), name.upper().replace("-", "_"))}
    return Chosen(selection, tuple(others), env)
