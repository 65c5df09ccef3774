"""Prints NVML's GPUs as JSON. It runs as a short-lived child: an attached client blocks GPU resets."""

import contextlib
import glob
import json
import os
import re
import sys
from collections.abc import Iterator, Set

import pynvml

PROC = "/proc/driver/nvidia"
# NVML's brands by their numbers, under the names that images' requirements use.
BRANDS = (
    "unknown quadro tesla nvs grid geforce titan vapps vpc vcs vws cloudgaming quadrortx nvidiartx nvidia"
    " geforcertx titanrtx"
)


def _is_split(card: object) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(card)[0])
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            raise
        return False


def _caps(minor: int, gpu_instance: object, compute_instance: object) -> list[str]:
    """Returns the two device files that open a MIG instance."""
    with open(f"{PROC}-caps/mig-minors") as file:
        minors = dict(line.split() for line in file)
    instance = f"gpu{minor}/gi{gpu_instance}"
    keys = (f"{instance}/access", f"{instance}/ci{compute_instance}/access")
    return [f"/dev/nvidia-caps/nvidia-cap{minors[key]}" for key in keys]


def _instances(card: object, minor: int) -> Iterator[dict[str, object]]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
        except pynvml.NVMLError as error:
            # An empty slot, or one that a device filter hides.
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION):
                raise
            continue
        ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
        yield {
            "uuid": pynvml.nvmlDeviceGetUUID(handle),
            "name": pynvml.nvmlDeviceGetName(handle),
            "caps": _caps(minor, *ids),
        }


def _describe(handle: object, minor: int) -> list[dict[str, object]]:
    """Describes a card, or in MIG mode each of its instances."""
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    card = {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "pci": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        "minor": minor,
        "name": pynvml.nvmlDeviceGetName(handle),
    }
    with contextlib.suppress(pynvml.NVMLError):
        card["brand"] = dict(enumerate(BRANDS.split())).get(pynvml.nvmlDeviceGetBrand(handle), "unknown")
    with contextlib.suppress(pynvml.NVMLError):
        card["arch"] = "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    return [card | instance for instance in _instances(handle, minor)] if _is_split(handle) else [card]


def _lost_cards(answered: Set[int]) -> Iterator[dict[str, object]]:
    """Yields the cards that the kernel's driver has and we may open, apart from those with these minors.

    NVML tells nothing about a card that it can't reach, not even which one it is.
    """
    for path in glob.glob(f"{PROC}/gpus/*/information"):
        facts = {}
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            facts = dict(re.findall(r"^([^:\n]+):[ \t]*(.*)$", file.read(), re.MULTILINE))
        if "Device Minor" not in facts or facts.get("GPU Excluded") == "Yes":
            continue
        minor = int(facts["Device Minor"])
        if minor not in answered and os.access(f"/dev/nvidia{minor}", os.R_OK | os.W_OK):
            pci = os.path.basename(os.path.dirname(path))
            yield {"uuid": facts.get("GPU UUID", "GPU-?"), "pci": pci, "minor": minor, "is_lost": True}


def _lost_instances(card: dict[str, object]) -> Iterator[dict[str, object]]:
    """Yields the MIG instances of a lost card, each of which has an index in Slurm."""
    for path in glob.glob(f"{PROC}/capabilities/gpu{card['minor']}/mig/gi*/ci*"):
        minor, gpu_instance, compute_instance = re.findall(r"[0-9]+", path)[-3:]
        yield card | {"caps": _caps(int(minor), gpu_instance, compute_instance)}


def _gpus() -> list[dict[str, object]]:
    gpus = []
    answered = set()
    errors = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            minor = pynvml.nvmlDeviceGetMinorNumber(handle)
            gpus += _describe(handle, minor)
            answered.add(minor)
        except pynvml.NVMLError as error:
            # Old drivers count the GPUs that a device filter hides.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                errors.append(error)
    lost = list(_lost_cards(answered))
    if len(lost) < len(errors):
        # Without the place of each lost card, the others could get the wrong indices.
        raise errors[0]
    for card in lost:
        gpus += list(_lost_instances(card)) or [card]
    return gpus


def main() -> None:
    try:
        pynvml.nvmlInit()
        gpus = _gpus()
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        versions = {"driver_version": pynvml.nvmlSystemGetDriverVersion(), "cuda_version": f"{major}.{minor}"}
        print(json.dumps({**versions, "gpus": gpus}))
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        sys.exit(str(error))
