"""Chooses how a GPU's driver gets into a container: for NVIDIA's by a CDI spec or as its own files."""

import contextlib
import functools
import glob
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan.model import DRIVER_LIBRARIES, Driver, Edits
from ..wire.values import Gpu
from . import cdi, drm, edits, graphics
from .cdi import Unusable

CONTROL_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
PROGRAMS = ("nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MODESET = "/dev/nvidia-modeset"
PROGRAMS_INSIDE = "/usr/bin"
# EGL's bridges to the window systems and the compiler for older GPUs don't carry the driver's version.
OWN_VERSIONS = ("libnvidia-egl-", "libnvidia-nvvm70.")
SOCKETS = ("/var/run/nvidia-persistenced/socket", "/var/run/nvidia-fabricmanager/socket")
CHANNEL = re.compile(r"/dev/nvidia-caps-imex-channels/channel[0-9]{1,9}")


def is_reachable(path: str) -> bool:
    """Whether it is a device that its own mode guards. Its copy in a container lacks the directory's."""
    try:
        real = os.path.realpath(path)
        directory = os.path.dirname(real)
        mode = os.stat(real).st_mode
        while directory.startswith("/dev/") and os.stat(directory).st_mode & stat.S_IXOTH:
            directory = os.path.dirname(directory)
    except OSError:
        return False
    return path.startswith("/dev/") and directory == "/dev" and (stat.S_ISCHR(mode) or stat.S_ISBLK(mode))


def _own_devices(gpus: Sequence[Gpu]) -> tuple[str, ...]:
    return (*filter(os.path.exists, CONTROL_DEVICES), *dict.fromkeys(path for gpu in gpus for path in gpu.files))


def _load_uvm() -> None:
    """Natively the first CUDA program loads this module, but from a container it can't."""
    modprobe = shutil.which("nvidia-modprobe", path=SYSTEM_PATH)
    if modprobe and not os.path.exists("/dev/nvidia-uvm"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([modprobe, "-u", "-c=0"], capture_output=True, timeout=30, check=False)


def _library_directories() -> set[str]:
    ldconfig = shutil.which("ldconfig", path=SYSTEM_PATH) or "ldconfig"
    listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True, check=False).stdout
    # The 32-bit libraries have the same names, and no "64" among their tags.
    return {
        os.path.dirname(os.path.realpath(line.rpartition(" => ")[2]))
        for line in listing.splitlines()
        if line.strip().startswith(("libnvidia-ml.so.1 ", "libcuda.so.1 ")) and "64" in line.partition(" => ")[0]
    }


@functools.lru_cache(maxsize=1)
def _driver_files(version: str, _cache_changed: int) -> tuple[tuple[str, str], ...]:
    """Finds every library of this version under each of its names. A fixed list would rot with each driver."""
    files = {}
    for directory in sorted(_library_directories()):
        top = glob.escape(directory)
        for path in sorted(glob.glob(f"{top}/lib*.so*") + glob.glob(f"{top}/vdpau/lib*.so*")):
            real = os.path.realpath(path)
            name = os.path.basename(real)
            if (name.endswith(f".so.{version}") or name.startswith(OWN_VERSIONS)) and os.path.exists(real):
                files[f"{DRIVER_LIBRARIES}/{os.path.basename(path)}"] = real
    if vdpau := files.get(f"{DRIVER_LIBRARIES}/libvdpau_nvidia.so.{version}"):
        # Outside its own directory, which differs between images, libvdpau looks only for this name.
        files[f"{DRIVER_LIBRARIES}/libvdpau_nvidia.so"] = vdpau
    if f"{DRIVER_LIBRARIES}/libnvidia-ml.so.1" not in files:
        raise Unusable(f"ldconfig knows no libnvidia-ml.so.1 of version {version}")
    for name in PROGRAMS:
        if program := shutil.which(name, path=SYSTEM_PATH):
            files[f"{PROGRAMS_INSIDE}/{name}"] = os.path.realpath(program)
    return tuple((source, target) for target, source in files.items())


def _sockets() -> Iterator[tuple[str, str]]:
    """Yields the sockets of the driver's daemons. A mount bypasses its directory's mode, so that must let all in."""
    for path in SOCKETS:
        real = Path(path).resolve()
        with contextlib.suppress(OSError):
            if real.is_socket() and all(parent.stat().st_mode & stat.S_IXOTH for parent in real.parents):
                yield str(real), path


def by_route(route: str, gpus: Sequence[Gpu], version: str, specs: cdi.Specs) -> Driver:
    if route == "cdi":
        nodes, found = specs.of_gpus(gpus)
        return Driver("cdi", nodes, version=version, edits=found)
    # With a keeper no hook runs, and the files that it would bring are the driver's own.
    if route == "hook" and specs.for_docker:
        if not shutil.which("nvidia-container-runtime-hook", path=SYSTEM_PATH):
            raise Unusable("nvidia-container-runtime-hook is not installed")
        # Listed as devices too, or the container would lose them at the next `systemctl daemon-reload`.
        return Driver("hook", _own_devices(gpus), version=version)
    files = _driver_files(version, os.stat("/etc/ld.so.cache").st_ctime_ns)
    libraries = tuple(target for _, target in files if target.startswith(f"{DRIVER_LIBRARIES}/"))
    return Driver("binds", _own_devices(gpus), (*files, *_sockets()), version, edits=Edits(libraries=libraries))


def choose(wanted: str, gpus: Sequence[Gpu], version: str, specs: cdi.Specs) -> Driver:
    if gpus[0].vendor == "amd":
        # ROCm's libraries are the image's own.
        return Driver("amd", (drm.KFD, *(gpu.device for gpu in gpus)))
    _load_uvm()
    reasons = []
    for route in ("cdi", "hook", "binds") if wanted == "auto" else (wanted,):
        try:
            return by_route(route, gpus, version, specs)
        except Unusable as reason:
            reasons.append(f"{route}: {reason}")
    raise SdockerError(
        f"NVIDIA's driver can't be brought into the container ({'; '.join(reasons)})",
        "tell the admins; `sdocker doctor` on this node says how to mend it",
    )


def completed(driver: Driver, gpus: Sequence[Gpu], drawing: bool, keep: Callable[[str], str]) -> Driver:
    """Adds what the route doesn't bring. NVIDIA's hook has only libraries, and an older CDI spec lacks some files."""
    nodes = filter(is_reachable, [*(node for gpu in gpus for node in gpu.drm), MODESET] if drawing else [])
    mounted = [*driver.files, *((mount.source, mount.target) for mount in driver.edits.mounts)]
    brought = {os.path.basename(mount.target) for mount in driver.edits.mounts}
    programs = [path for source, target in mounted if "/bin/" in target for path in edits.real_programs(source)]
    files = graphics.loader_files(drawing, keep) if driver.route != "amd" else ()
    return replace(
        driver,
        devices=tuple(dict.fromkeys([*driver.devices, *nodes])),
        files=(
            *driver.files,
            *((path, path) for path in programs if all(path != target for _, target in mounted)),
            *(pair for pair in files if os.path.basename(pair[1]) not in brought),
        ),
        graphics=drawing,
    )


def with_channels(driver: Driver, channels: Sequence[str]) -> Driver:
    """Adds the task's IMEX channels, by which GPUs on several nodes share memory."""
    return replace(driver, devices=tuple(dict.fromkeys([*driver.devices, *filter(CHANNEL.fullmatch, channels)])))
