"""The doctor's checks of the node's GPUs, their driver, and the policy's other devices."""

import contextlib
import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..devices import cdi, driver, inventory, observe, published
from ..devices.cdi import Unusable
from ..plan.gpus import describe_lost
from ..slurm import conf, gres
from ..wire import sdockerd
from ..wire.config import Config
from ..wire.driver import Inventory
from ..wire.values import Finding

# In direct mode, earlier releases let an image run code as root through NVIDIA's hooks (CVE-2025-23266).
SAFE_TOOLKIT = (1, 17, 8)


def _gres(found: Inventory) -> Finding:
    lines = gres.records(conf.node_name())
    listed = set(map(os.path.realpath, gres.listed_files(lines)))
    real = {gpu.device for gpu in found.gpus}
    numbered = gres.numbered(found.gpus)
    detects = {line.get("autodetect", "off").lower() for line in lines} - {"off"}
    fix = "put AutoDetect=nvml in gres.conf, and restart slurmd"
    if not listed and not detects:
        return Finding("gres", "fail", f"gres.conf lists none of NVML's {len(numbered)} GPUs", fix)
    if unknown := sorted(listed - real):
        return Finding("gres", "fail", f"gres.conf lists {', '.join(unknown)}, which NVML doesn't know", fix)
    if free := [gpu.device for gpu in numbered if gpu.slurm_index is None]:
        return Finding("gres", "warn", f"gres.conf leaves out {', '.join(free)}, which every job can then open", fix)
    if [gpu.slurm_index for gpu in numbered] != list(range(len(numbered))):
        return Finding("gres", "warn", "Slurm numbers the GPUs in another order than NVML and CUDA do", fix)
    return Finding("gres", "ok", f"gres.conf agrees with NVML on {len(numbered)} GPUs")


def _route(config: Config, found: Inventory, specs: cdi.Specs) -> Iterator[Finding]:
    regenerate = "nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml"
    for fault in specs.unreadable():
        yield Finding("cdi", "warn", fault, "mend or remove that file")
    try:
        route = driver.choose(config.gpus.route, found.gpus, found.driver_version, specs).route
    except SdockerError as error:
        yield Finding("driver", "fail", error.message, f'set gpus.route = "auto"; for CDI, run {regenerate}')
        return
    yield Finding("driver", "ok", f"version {found.driver_version} reaches containers by {route}")
    try:
        driver.by_route("cdi", found.gpus, found.driver_version, specs)
    except Unusable as reason:
        if "stale" in str(reason):
            yield Finding("cdi", "warn", str(reason), regenerate)
    if not os.path.exists("/dev/nvidia-uvm"):
        fix = "run nvidia-modprobe -u -c=0 at boot"
        yield Finding("uvm", "fail", "/dev/nvidia-uvm is missing, so CUDA can't start", fix)
    if route != "binds" and specs.for_docker:
        yield from _toolkit()


def _toolkit() -> Iterator[Finding]:
    programs = (shutil.which(name, path=driver.SYSTEM_PATH) for name in ("nvidia-ctk", "nvidia-container-runtime-hook"))
    if toolkit := next(filter(None, programs), None):
        text = subprocess.run([toolkit, "--version"], capture_output=True, text=True, timeout=10, check=False).stdout
        version = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
        detail = f"NVIDIA's container toolkit is {version[0] if version else 'of unknown version'}"
        if version and tuple(map(int, version.groups())) >= SAFE_TOOLKIT:
            yield Finding("toolkit", "ok", detail)
        else:
            fix = 'upgrade it and regenerate the CDI spec, or set gpus.route = "binds"'
            yield Finding("toolkit", "fail", f"{detail}; before 1.17.8, an image can become root", fix)


def _site_devices(config: Config, specs: cdi.Specs) -> Iterator[Finding]:
    empty = [pattern for pattern in config.devices.files if not any(map(driver.is_reachable, glob.glob(pattern)))]
    empty += [kind for kind in config.devices.cdi_kinds if not specs.of_kind(kind)]
    if empty:
        fix = "name files or patterns, and not directories; a CDI kind needs a current spec"
        yield Finding("site-devices", "warn", f"no device here is {' or '.join(empty)}", fix)


def _inventory(config: Config) -> tuple[Inventory, bool]:
    """Returns the GPUs, and whether they are all of the node's."""
    with contextlib.suppress(sdockerd.Down):
        if found := published.of_site():
            return found, True
    return inventory.query(config.gpus.nvml_timeout_seconds), not observe.task({}).filtered


def examine(config: Config, is_direct: bool) -> Iterator[Finding]:
    specs = cdi.Specs(cdi.DIRECTORIES, for_docker=is_direct)
    yield from _site_devices(config, specs)
    if not inventory.has_gpus():
        yield Finding("driver", "ok", "this node has no NVIDIA or AMD GPUs")
        return
    task = observe.task({})
    if task.filtered and not task.usable_devices and not sdockerd.is_installed():
        yield Finding("driver", "skip", "this job has no GPU", "srun --gres=gpu:1 sdocker doctor")
        return
    try:
        found, are_all = _inventory(config)
    except SdockerError as error:
        yield Finding("driver", "fail", error.message, "reload or reinstall NVIDIA's driver, until nvidia-smi works")
        return
    if not found.driver_version:
        yield Finding("driver", "ok", f"{len(found.gpus)} AMD GPUs; ROCm comes from the image")
        return
    if are_all:
        yield _gres(found)
    for lost in dict.fromkeys(describe_lost(gpu) for gpu in found.gpus if gpu.is_lost):
        yield Finding("gpu", "fail", lost, "drain the node and restart it; dmesg has the driver's Xid message")
    if working := tuple(gpu for gpu in found.gpus if not gpu.is_lost):
        yield from _route(config, replace(found, gpus=working), specs)
