"""The files by which the GL, EGL, Vulkan and OpenCL loaders of an image find NVIDIA's driver."""

import contextlib
import glob
import json
import os
from collections.abc import Callable

PLACES = ("/usr/share", "/usr/local/share", "/etc")
# In the container these go below /usr/share, which every loader searches.
PATTERNS = (
    "vulkan/icd.d/*nvidia*.json",
    "vulkan/implicit_layer.d/*nvidia*.json",
    "glvnd/egl_vendor.d/*nvidia*.json",
    "egl/egl_external_platform.d/*nvidia*.json",
    "nvidia/nvoptix.bin",
    "nvidia/nvidia-application-profiles-*-rc",
)
OPENCL = "/etc/OpenCL/vendors/nvidia.icd"


def _portable(path: str, keep: Callable[[str], str]) -> str:
    """Returns the file to mount, which is a changed copy if it names the library by a path that only the node has."""
    with contextlib.suppress(OSError, ValueError, AttributeError), open(path) as file:
        description = json.load(file) if path.endswith(".json") else {}
        for part in (part for part in description.values() if isinstance(part, dict)):
            if "/" in part.get("library_path", ""):
                part["library_path"] = os.path.basename(part["library_path"])
                return keep(json.dumps(description))
    return os.path.realpath(path)


def loader_files(graphics: bool, keep: Callable[[str], str]) -> tuple[tuple[str, str], ...]:
    """Returns each file's path on the node and its path inside. `keep` stores a text, and returns its path."""
    files = {OPENCL: os.path.realpath(OPENCL)} if os.path.isfile(OPENCL) else {}
    for place in PLACES if graphics else ():
        for path in sorted(found for pattern in PATTERNS for found in glob.glob(f"{place}/{pattern}")):
            if os.path.isfile(path) and "i686" not in path:
                files[f"/usr/share{path.removeprefix(place)}"] = _portable(path, keep)
    return tuple((source, target) for target, source in files.items())
