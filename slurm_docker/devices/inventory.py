"""The node's GPUs, cached for as long as nothing about the driver has changed."""

import contextlib
import glob
import json
import math
import os
import subprocess
import sys
import threading
import time

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..wire import schema
from ..wire.helpers import Inventory
from ..wire.values import Gpu
from . import drm

CHILD = "import sys; sys.path[:] = sys.argv[1:]; from slurm_docker.devices.nvml import main; main()"
# A GPU can come back without any other sign, so an inventory with a lost one is kept only for this long.
LOST_SECONDS = 30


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
    found, nodes = schema.load(Inventory, json.loads(output)), drm.nodes()
    gpus = [gpu if gpu.caps else replace(gpu, drm=tuple(nodes.get(gpu.pci, ()))) for gpu in found.gpus]
    return replace(found, gpus=tuple(sorted(gpus, key=_slurms_order)))


def _slurms_order(gpu: Gpu) -> tuple[object, ...]:
    return (1, gpu.minor, *(int(path.rpartition("cap")[2]) for path in gpu.caps)) if gpu.caps else (0, gpu.pci)


def fingerprint() -> list[object]:
    """Changes when the driver is reloaded or upgraded, or a GPU or MIG instance comes, goes or changes."""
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


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: tuple[list[object], Inventory] | None = None
        self._expiry = math.inf
        self._failure: tuple[float, SdockerError] | None = None

    def get(self, seconds: int) -> Inventory:
        asked = time.monotonic()
        with self._lock:
            # Those who queued behind a failing query share its result, and don't each wait for their own.
            if self._failure and self._failure[0] >= asked:
                raise SdockerError(self._failure[1].message, self._failure[1].hint)
            marks = fingerprint()
            if self._known is None or self._known[0] != marks or asked > self._expiry:
                try:
                    self._known = marks, query(seconds)
                except SdockerError as error:
                    self._failure = time.monotonic(), error
                    raise
                has_lost = any(gpu.is_lost for gpu in self._known[1].gpus)
                self._expiry = time.monotonic() + LOST_SECONDS if has_lost else math.inf
            return self._known[1]
