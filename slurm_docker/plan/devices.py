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
    """A node's cards for the fabric are alike, whether they are a GRES or not."""
    return "infiniband" if device.name.startswith("/dev/infiniband/uverbs") else device.kind


def _by_path(paths: Sequence[str], selection: Selection, others: Sequence[Device]) -> tuple[Selection, list[Device]]:
    def names(path: str, files: Sequence[str]) -> bool:
        return any(is_within(file, path) for file in files)

    named_gpus, named = [], []
    for path in (path for path in paths if not COMMON.fullmatch(path)):
        found_gpus = [gpu.uuid for gpu in selection.gpus if names(path, (*gpu.files, *gpu.drm))]
        found = [each for each in others if path in (each.name, f"{each.kind}=all") or names(path, each.files)]
        if not (found or found_gpus or (path == "/dev/dri" and selection.gpus)):
            own = [*(gpu.device for gpu in selection.gpus), *(each.name for each in others)]
            raise SdockerError(
                f"the device {path[:200]} is not among this task's: {', '.join(dict.fromkeys(own)) or 'none'}",
                "leave it out to get them all; ask Slurm for more with --gres, or the admins for devices.files",
            )
        named_gpus += found_gpus
        named += found
    if named_gpus:
        selection = gpus.narrow(selection, GpuChoice("--device", names=tuple(named_gpus)))
    kinds = {*map(_family, named)}
    return selection, [each for each in others if each in named or _family(each) not in kinds]


def _too_many(name: str, value: str, available: int) -> SdockerError:
    return SdockerError(
        f"--generic-resource {name}={value} asks for more than this task's {available}",
        f"ask Slurm for it: srun --gres={name.lower()}:{value} ...",
    )


def choose(request: RunRequest, selection: Selection, others: Sequence[Device], amount: Callable[[str], int]) -> Chosen:
    """`amount` tells how much the job has of a GRES that has no files."""
    selection, others = _by_path(request.devices, selection, others)
    env: dict[str, str] = {}
    for name in dict.fromkeys(name for name, _ in request.resources):
        values = [value for key, value in request.resources if key == name]
        count = int(values[0]) if len(values) == 1 and re.fullmatch(r"[0-9]{1,18}", values[0]) else None
        own = [each for each in others if each.kind == name.lower()]
        if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
            raise SdockerError(f"--generic-resource: {name[:80]!r} is not a name", "write gpu=2, or SSD=1")
        if not own and "gpu" in re.split("[-_]", name.lower()):
            source = f"--generic-resource {name}={','.join(values)}"[:200]
            selection = gpus.narrow(
                selection, GpuChoice(source, count, tuple(values) if count is None and values != ["all"] else None)
            )
            text = ",".join(gpu.uuid for gpu in selection.gpus)
        elif count is None:
            raise SdockerError(f"--generic-resource {name}: only GPUs can be named", f"write one count, as in {name}=1")
        elif count > (available := len(own) or amount(name.lower())):
            raise _too_many(name, values[0], available)
        else:
            others = [each for each in others if each not in own[count:]]
            text = ",".join(each.name for each in own[:count]) if own else str(count)
        # Swarm keeps a hyphen, and a shell then drops the variable.
        env |= {f"DOCKER_RESOURCE_{spelling}": text for spelling in (name.upper(), name.upper().replace("-", "_"))}
    return Chosen(selection, tuple(others), env)
