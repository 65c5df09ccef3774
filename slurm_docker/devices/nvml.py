"""Prints NVML's GPUs as JSON. It runs as a short-lived child: an attached client blocks GPU resets."""

import json
import sys
from collections.abc import Iterator

import pynvml


def _is_split(card: object) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(card)[0])
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            raise
        return False


def _instances(card: object, minor: int) -> Iterator[dict[str, object]]:
    with open("/proc/driver/nvidia-caps/mig-minors") as file:
        minors = dict(line.split() for line in file)
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
        except pynvml.NVMLError as error:
            # An empty slot, or one that a device filter hides.
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION):
                raise
            continue
        instance = f"gpu{minor}/gi{pynvml.nvmlDeviceGetGpuInstanceId(handle)}"
        keys = (f"{instance}/access", f"{instance}/ci{pynvml.nvmlDeviceGetComputeInstanceId(handle)}/access")
        yield {
            "uuid": pynvml.nvmlDeviceGetUUID(handle),
            "name": pynvml.nvmlDeviceGetName(handle),
            "caps": [f"/dev/nvidia-caps/nvidia-cap{minors[key]}" for key in keys],
        }


def _describe(handle: object) -> list[dict[str, object]]:
    """A card in MIG mode is only its instances."""
    pci, minor = pynvml.nvmlDeviceGetPciInfo(handle), pynvml.nvmlDeviceGetMinorNumber(handle)
    card = {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "pci": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        "minor": minor,
        "name": pynvml.nvmlDeviceGetName(handle),
    }
    return [card | instance for instance in _instances(handle, minor)] if _is_split(handle) else [card]


def main() -> None:
    try:
        pynvml.nvmlInit()
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                gpus += _describe(pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError as error:
                # Old drivers count the GPUs that a device filter hides.
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                    raise
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        versions = {"driver_version": pynvml.nvmlSystemGetDriverVersion(), "cuda_version": f"{major}.{minor}"}
        print(json.dumps({**versions, "gpus": gpus}))
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        sys.exit(str(error))
