"""Lists the node's GPUs, and tells whether anything about them has changed."""

import contextlib
import glob
import json
import os
import subprocess
import sys
import threading

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..wire import schema
from ..wire.driver import Inventory
from ..wire.values import Gpu
from . import drm

CHILD = "import sys; sys.path[:] = sys.argv[1:]; from slurm_docker.devices.nvml import main; main()"


def _silent(seconds: int) -> SdockerError:
    return SdockerError(
        f"NVIDIA's driver did not answer within {seconds} s", "tell the admins; nvidia-smi on this node will hang too"
    )


def has_gpus() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*")) or os.path.exists(drm.KFD)


def query(seconds: int) -> Inventory:
    if os.path.exists(drm.KFD) and not glob.glob("/dev/nvidia[0-9]*"):
        return Inventory(gpus=drm.amd_gpus())
    child = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", CHILD, *filter(None, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        output, errors = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        # A process stuck in the driver may never die, so we don't wait for it.
        child.kill()
        threading.Thread(target=child.communicate, daemon=True).start()
        raise _silent(seconds) from None
    if child.returncode:
        cause = errors.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise SdockerError(
            f"NVML can't list this node's GPUs: {cause}", "tell the admins; see what nvidia-smi says here"
        )
    found = schema.load(Inventory, json.loads(output))
    nodes = drm.nodes()
    gpus = [gpu if gpu.caps else replace(gpu, drm=tuple(nodes.get(gpu.pci, ()))) for gpu in found.gpus]
    return replace(found, gpus=tuple(sorted(gpus, key=_slurms_order)))


def _slurms_order(gpu: Gpu) -> tuple[object, ...]:
    return (1, gpu.minor, *(int(path.rpartition("cap")[2]) for path in gpu.caps)) if gpu.caps else (0, gpu.pci)


def fingerprint() -> list[object]:
    """Returns marks that change when the driver is reloaded or upgraded, or when a GPU or MIG instance changes."""
    marks: list[object] = []
    # An instance that is made again gets new entries, even where it gets the same numbers.
    instances = glob.glob("/proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*")
    for path in sorted([*glob.glob("/dev/nvidia*"), *instances, "/dev/dri", drm.KFD, "/etc/ld.so.cache"]):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            marks.append((path, status.st_ino, status.st_rdev, status.st_ctime_ns))
    for pci in sorted(map(os.path.basename, glob.glob("/proc/driver/nvidia/gpus/*"))):
        marks.append(pci)
        # The vendor's number, which anyone may read, turns to all ones when a card falls off the bus.
        with contextlib.suppress(OSError), open(f"/sys/bus/pci/devices/{pci}/config", "rb", buffering=0) as file:
            marks.append(file.read(2))
    with contextlib.suppress(OSError):
        marks.append(os.stat("/sys/module/nvidia").st_ino)
    return marks
