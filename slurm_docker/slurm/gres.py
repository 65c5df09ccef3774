"""Slurm's index for each GPU: its position among the node's GRES records, which is not its minor."""

import os
from collections.abc import Mapping, Sequence

from ..common.frozen import replace
from ..wire.values import Gpu
from . import conf


def records(node: str) -> list[dict[str, str]]:
    """Returns the lines of gres.conf that hold for a node."""
    lines = map(dict, conf.read("gres.conf"))
    return [line for line in lines if "nodename" not in line or conf.includes(line["nodename"], node)]


def _entries(node: str, name: str) -> list[str]:
    """Returns the entries such as gpu:a100:4 that slurm.conf gives a node for one GRES."""
    for line in map(dict, conf.read("slurm.conf")):
        if "gres" in line and conf.includes(line.get("nodename", ""), node):
            return [entry for entry in line["gres"].split(",") if entry.lower().startswith(f"{name}:")]
    return []


def type_order(node: str, name: str = "gpu") -> list[str]:
    return [entry.split(":")[1] for entry in _entries(node, name)]


def _gpu_count(node: str) -> int:
    """Returns how many GPUs slurm.conf gives a node, or 0 if it doesn't say."""
    counts = [entry.rpartition(":")[2] for entry in _entries(node, "gpu")]
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _listed(lines: Sequence[dict[str, str]], types: Sequence[str], name: str) -> list[tuple[str, ...]]:
    """Returns the files of each device of a GRES, grouped as Slurm does by the types in slurm.conf."""
    own = [line for line in lines if line.get("name", "").lower() == name]
    own.sort(key=lambda line: types.index(line["type"]) if line.get("type") in types else len(types))
    found: list[tuple[str, ...]] = []
    for line in own:
        found += [(path,) for path in conf.expand(line.get("file", ""))]
        found += filter(None, [tuple(conf.expand(line.get("multiplefiles", "")))])
    return found


def listed_files(lines: Sequence[dict[str, str]]) -> list[str]:
    return [files[0] for files in _listed(lines, (), "gpu")]


def devices(node: str) -> dict[str, list[tuple[str, ...]]]:
    """Returns the files of each GRES's devices, by Slurm's index. Shards and MPS are parts of the GPUs."""
    lines = records(node)
    names = {line["name"].lower() for line in lines if "name" in line} - {"shard", "mps"}
    return {name: _listed(lines, type_order(node, name), name) for name in sorted(names)}


def _gpu_with(files: Sequence[str], gpus: Sequence[Gpu]) -> Gpu | None:
    real = {*map(os.path.realpath, files)}
    return next((gpu for gpu in gpus if {*gpu.files} <= real), None)


def _autodetect(lines: Sequence[dict[str, str]]) -> str:
    """Returns the value of the last AutoDetect."""
    return next((line["autodetect"].lower() for line in reversed(lines) if "autodetect" in line), "")


def order(lines: Sequence[dict[str, str]], types: Sequence[str], gpus: Sequence[Gpu]) -> list[Gpu | None]:
    """Returns the GPUs by Slurm index. `gpus` is the whole node's, in the inventory's order."""
    listed = [_gpu_with(files, gpus) for files in _listed(lines, types, "gpu")]
    detect = _autodetect(lines)
    if listed and detect in ("", "off"):
        return listed
    found = sorted(gpus, key=lambda gpu: gpu.minor) if detect == "nvidia" else gpus
    return [gpu for gpu in found if not listed or gpu in listed]


def numbered(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Returns the node's GPUs with their Slurm indices; None for one that Slurm doesn't manage."""
    node = conf.node_name()
    working = [gpu for gpu in gpus if not gpu.is_lost]
    if len(working) < len(gpus) and _gpu_count(node) == len(working) and not listed_files(records(node)):
        # The admins have put the node back in service without its lost GPUs, so Slurm counts only the others.
        gpus = working
    managed = order(records(node), type_order(node), gpus)
    return tuple(replace(gpu, slurm_index=managed.index(gpu) if gpu in managed else None) for gpu in gpus)


def numbered_among_hidden(gpus: Sequence[Gpu], step: str, variables: Mapping[str, str]) -> tuple[Gpu, ...]:
    """Numbers GPUs from under a device filter, where NVML shows only the task's and nothing can be counted.

    Slurm's variables are right only for a task that has all of its step's GPUs. Others get no index.
    """
    indices = variables.get("SLURM_STEP_GPUS" if step.isdigit() else "SLURM_JOB_GPUS", "").split(",")
    managed = sorted(
        (gpu for gpu in numbered(gpus) if gpu.slurm_index is not None), key=lambda gpu: gpu.slurm_index or 0
    )
    whole = variables.get("SLURM_GPUS_ON_NODE") == str(len(managed)) == str(len(indices))
    if not whole or not all(index.isdecimal() for index in indices):
        return tuple(gpus)
    by_uuid = {gpu.uuid: int(index) for gpu, index in zip(managed, indices, strict=True)}
    return tuple(replace(gpu, slurm_index=by_uuid.get(gpu.uuid)) for gpu in gpus)
