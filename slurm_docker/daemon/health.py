"""The doctor's checks that need Docker's socket or a view of every GPU. For users, sdockerd runs them."""

import contextlib
import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..containers import engines
from ..devices import cdi, driver, inventory
from ..devices.cdi import Unusable
from ..images import space
from ..plan.gpus import describe_lost
from ..rootfs import ranges
from ..runtime.api import PING_SECONDS, Engine
from ..slurm import cgroups, conf, gres
from ..wire.config import Config
from ..wire.helpers import Inventory
from ..wire.values import Finding, Status

# Earlier releases let an image run code as root through NVIDIA's hooks (CVE-2025-23266).
SAFE_TOOLKIT = (1, 17, 8)
# Earlier releases' prune leaves the lease by which containerd keeps a cancelled pull.
PRUNING_DOCKER = (27, 4)


def _gres(found: Inventory) -> Finding:
    lines = gres.records(conf.node_name())
    listed, real = set(map(os.path.realpath, gres.listed_files(lines))), {gpu.device for gpu in found.gpus}
    numbered = gres.numbered(found.gpus)
    detects = {line.get("autodetect", "off").lower() for line in lines} - {"off"}
    fix = "put AutoDetect=nvml in gres.conf, and restart slurmd"
    if not listed and not detects:
        return Finding("gres", "fail", f"gres.conf lists none of NVML's {len(numbered)} GPUs", fix)
    if listed - real:
        return Finding(
            "gres", "fail", f"gres.conf lists {', '.join(sorted(listed - real))}, which NVML doesn't know", fix
        )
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
        yield Finding(
            "uvm", "fail", "/dev/nvidia-uvm is missing, so CUDA can't start", "run nvidia-modprobe -u -c=0 at boot"
        )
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


def _containerd_store(docker: str) -> Iterator[Finding]:
    version = re.match(r"(\d+)\.(\d+)", docker)
    if version and tuple(map(int, version.groups())) < PRUNING_DOCKER:
        detail = f"with the containerd image store, Docker {docker} keeps a cancelled pull on its disk for a day"
        fix = "upgrade Docker to 27.4 or later; turning containerd-snapshotter off also helps, but hides every image"
        yield Finding("store", "warn", detail, fix)


def _live_restore(is_on: bool) -> Finding:
    if is_on:
        return Finding("live-restore", "ok", "containers go on while Docker restarts")
    detail = "a restart of Docker, as in a package upgrade, ends every containerised task on this node"
    fix = 'set "live-restore": true in /etc/docker/daemon.json, and run systemctl reload docker'
    return Finding("live-restore", "warn", detail, fix)


def _docker(config: Config, engine: Engine) -> Iterator[Finding]:
    info, runtime = engine.info(), config.docker.runtime
    yield Finding("docker", "ok", f"Docker {info['ServerVersion']}, with the {info['CgroupDriver']} cgroup driver")
    if runtime not in info["Runtimes"] or "nvidia" in runtime:
        yield Finding("runtime", "fail", f"{runtime} is not a plain runtime of Docker's", 'set docker.runtime = "runc"')
    yield _live_restore(bool(info.get("LiveRestoreEnabled")))
    if engine.has_containerd_store():
        yield from _containerd_store(info["ServerVersion"])


def _lacking_for_files() -> str:
    if cgroups.read("/proc/sys/user/max_user_namespaces") in ("", "0"):
        return "set the sysctl user.max_user_namespaces above 0"
    server = shutil.which("squashfuse_ll", path=driver.SYSTEM_PATH)
    # Old releases, such as Debian 12's, can't give the files an owner.
    if not server or b"uid=" not in subprocess.run([server, "-h"], capture_output=True, timeout=10, check=False).stderr:
        return "install squashfuse, 0.5 or later"
    with contextlib.suppress(OSError):
        if os.stat("/dev/fuse").st_mode & 0o006 == 0o006:
            return ""
    return "load the module fuse, and give /dev/fuse the mode 666"


def _root_file_systems(config: Config) -> Iterator[Finding]:
    if fix := _lacking_for_files():
        yield Finding("squashfs", "warn", "each job has to unpack a .sqsh file, as it can't be mounted here", fix)
    else:
        yield Finding("squashfs", "ok", ".sqsh files are mounted with squashfuse_ll")
    if missing := [name for name in ("skopeo", "tar2sqfs") if not shutil.which(name, path=driver.SYSTEM_PATH)]:
        detail = f"without {' and '.join(missing)}, users can't fetch, load or commit images of their own"
        yield Finding("stores", "warn", detail, "install skopeo and squashfs-tools-ng")
    if lacking := engines.lacking(config):
        status: Status = "warn" if engines.is_allowed(config) else "skip"
        yield Finding("engine", status, f"with-docker, compose and BuildKit can't run: {lacking[0]}", lacking[1])
    else:
        yield Finding("engine", "ok", "a user with a range of ids can have a Docker of their own in a job")
    try:
        ranges.check_apart(config.ranges.pool)
    except SdockerError as error:
        yield Finding("ranges", "fail", error.message, error.hint)
    else:
        pool = f", and the pool for uids from {config.ranges.pool_first_uid} on" * bool(config.ranges.pool)
        yield Finding("ranges", "ok", f"root inside has other users for those in {ranges.USERS}{pool}")


def check(config: Config, cache: inventory.Cache, sees_all_gpus: bool, direct: bool) -> Iterator[Finding]:
    # With no memory of earlier answers, so that an admin sees a change at once.
    engine = Engine(replace(config.docker, timeout_seconds=min(config.docker.timeout_seconds, PING_SECONDS)))
    specs = cdi.Specs.of_docker({}, direct)
    try:
        yield from _docker(config, engine)
        specs = cdi.Specs.of_docker(engine.info(), direct)
        yield from _site_devices(config, specs)
        space.require_space(engine, config)
    except SdockerError as error:
        yield Finding("docker", "fail", error.message, error.hint)
    if not direct:
        yield from _root_file_systems(config)
    yield from _gpus(config, cache, sees_all_gpus, specs)


def _gpus(config: Config, cache: inventory.Cache, sees_all_gpus: bool, specs: cdi.Specs) -> Iterator[Finding]:
    if not inventory.has_gpus():
        yield Finding("driver", "ok", "this node has no NVIDIA or AMD GPUs")
        return
    try:
        found = cache.get(config.gpus.nvml_timeout_seconds)
    except SdockerError as error:
        yield Finding("driver", "fail", error.message, "reload or reinstall NVIDIA's driver, until nvidia-smi works")
        return
    if not found.driver_version:
        yield Finding("driver", "ok", f"{len(found.gpus)} AMD GPUs; ROCm comes from the image")
        return
    if sees_all_gpus:
        yield _gres(found)
    for lost in dict.fromkeys(describe_lost(gpu) for gpu in found.gpus if gpu.is_lost):
        yield Finding("gpu", "fail", lost, "drain the node and restart it; dmesg has the driver's Xid message")
    if working := tuple(gpu for gpu in found.gpus if not gpu.is_lost):
        yield from _route(config, replace(found, gpus=working), specs)
