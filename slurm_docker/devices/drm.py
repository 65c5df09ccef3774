"""The kernel's graphics devices: the nodes of each card, and AMD's GPUs, which are nothing but those."""

import contextlib
import glob
import os

from ..wire.values import Gpu

CLASS = "/sys/class/drm"
AMD = "0x1002"
KFD = "/dev/kfd"


def nodes() -> dict[str, list[str]]:
    """Returns each card's device files, by its PCI address."""
    found: dict[str, list[str]] = {}
    for path in sorted(glob.glob(f"{CLASS}/card*") + glob.glob(f"{CLASS}/renderD*")):
        if os.path.exists(node := f"/dev/dri/{os.path.basename(path)}"):
            found.setdefault(os.path.basename(os.path.realpath(f"{path}/device")), []).append(node)
    return found


def _fact(node: str, name: str) -> str:
    with contextlib.suppress(OSError), open(f"{CLASS}/{os.path.basename(node)}/device/{name}") as file:
        return file.read().strip()
    return ""


def amd_gpus() -> tuple[Gpu, ...]:
    """In the order of their render nodes, which is the order in which the driver found them and ROCm lists them."""
    gpus = [
        Gpu(
            uuid=f"GPU-{_fact(node, 'unique_id') or pci}",
            pci=pci,
            minor=int(node.rpartition("D")[2]),
            name=_fact(node, "product_name"),
            vendor="amd",
            drm=tuple(own),
        )
        for pci, own in nodes().items()
        for node in own
        if "renderD" in node and _fact(node, "vendor") == AMD
    ]
    return tuple(sorted(gpus, key=lambda gpu: gpu.minor))
