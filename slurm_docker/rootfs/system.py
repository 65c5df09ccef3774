"""A container's /dev, /proc and /sys, and the files that name its host. They are made before its root changes."""

import contextlib
import os
import posixpath
import stat
from collections.abc import Sequence

from .. import launcher
from ..common import syscalls
from ..common.forks import doing
from ..common.units import is_within
from ..plan.model import GENERATED, INSIDE, Plan
from ..wire.driver import Attachment
from ..wire.values import Mount
from . import network_files, targets
from .shims import Shim

USUAL_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
USUAL_LINKS = {
    "ptmx": "pts/ptmx",
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
}
CGROUPS = "/sys/fs/cgroup"
# Docker hides these, as they tell of the node and its other users.
MASKED = (
    *(f"/proc/{name}" for name in ("acpi", "asound", "interrupts", "kcore", "keys", "latency_stats", "sched_debug")),
    *("/proc/scsi", "/proc/timer_list", "/proc/timer_stats", "/sys/firmware", "/sys/devices/virtual/powercap"),
)


def _bind(source: str, read_only: bool = False, is_device: bool = False) -> int:
    return targets.tree_of(Attachment(Mount("bind", source, source, read_only), is_device=is_device))


def _tmpfs(mode: int, size: int = 0) -> int:
    return targets.tree_of(Attachment(Mount("tmpfs", "", size=size, mode=mode)))


def _put(tree: int, path: str) -> None:
    """Attaches a tree at a path, which it creates if that is missing."""
    if not os.path.lexists(path):
        mode = os.fstat(tree).st_mode
        if not os.path.isdir(directory := posixpath.dirname(path)):
            os.makedirs(directory)
        if stat.S_ISDIR(mode):
            os.mkdir(path)
        else:
            # A listing, such as find's, shows the type of the mount point. Anyone may make the character device 0:0.
            os.mknod(path, 0o600 | (stat.S_IFCHR if stat.S_ISCHR(mode) else stat.S_IFREG))
    targets.attach(tree, path)
    os.close(tree)


def _fill_dev(top: str, plan: Plan, links: Sequence[tuple[str, str]]) -> None:
    """The devices are the task's own files, so their modes and ACLs hold inside, as Slurm's filter does."""
    _put(_tmpfs(0o755), f"{top}/dev")
    for path in (*filter(os.path.exists, USUAL_DEVICES), *plan.device_files):
        with doing(f"reach the device {path}"):
            _put(_bind(path, is_device=True), top + path)
    _put(syscalls.new_file_system("devpts", {"ptmxmode": "666", "mode": "620"}), f"{top}/dev/pts")
    _put(_tmpfs(0o1777, plan.shm_size), f"{top}/dev/shm")
    if not plan.host_ipc:
        _put(syscalls.new_file_system("mqueue", {}), f"{top}/dev/mqueue")
    elif os.path.isdir("/dev/mqueue"):
        _put(_bind("/dev/mqueue"), f"{top}/dev/mqueue")
    for name, text in USUAL_LINKS.items():
        os.symlink(text, f"{top}/dev/{name}")
    for path, text in links:
        leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(path), text))
        if is_within(path, "/dev") and leads_to in plan.device_files:
            os.makedirs(top + posixpath.dirname(path), exist_ok=True)
            os.symlink(text, top + path)
    _put(_bind(launcher.PROGRAM, read_only=True), f"{top}{INSIDE}/shim")
    os.mkdir(top + GENERATED)
    for name, text in network_files.texts(plan).items():
        with open(f"{top}{GENERATED}/{name}", "w", errors="surrogateescape") as file:
            file.write(text)


def _show_memory_limit(top: str, limit: int) -> None:
    """Programs size themselves from the limit at the top of the hierarchy, which in Docker is their container's.

    The rest stays as on the node, for those that follow /proc/self/cgroup.
    """
    with open(text := f"{top}{GENERATED}/memory", "w") as file:
        file.write(f"{limit}\n")
    is_v2 = os.path.exists(f"{CGROUPS}/cgroup.controllers")
    path = f"{CGROUPS}/memory.max" if is_v2 else f"{CGROUPS}/memory/memory.limit_in_bytes"
    if is_v2 and not os.path.exists(path):
        # The top cgroup has no such file, and none can be made in it.
        _put(_tmpfs(0o755), top + CGROUPS)
        for name in os.listdir(CGROUPS):
            _put(_bind(f"{CGROUPS}/{name}"), f"{top}{CGROUPS}/{name}")
    if is_v2 or os.path.exists(path):
        _put(_bind(text), top + path)


def _fill_sys(top: str, network: str) -> None:
    """A sysfs lists the network interfaces of the namespace in which it was mounted."""
    if network != "host":
        # The kernel allows no new one if the node covers a part of its own.
        with contextlib.suppress(PermissionError):
            _put(syscalls.new_file_system("sysfs", {}, syscalls.READ_ONLY), f"{top}/sys")
            _put(_bind(CGROUPS), top + CGROUPS)
            return
    _put(_bind("/sys"), f"{top}/sys")
    if network != "host":
        _put(_tmpfs(0o755), f"{top}/sys/class/net")


def _mask(top: str) -> None:
    for path in filter(os.path.exists, (top + path for path in MASKED)):
        _put(_tmpfs(0o555) if os.path.isdir(path) else _bind("/dev/null", is_device=True), path)


def make(top: str, plan: Plan, links: Sequence[tuple[str, str]], init: Shim | None) -> dict[str, int]:
    """Puts them together at `top`, a directory that is covered for this. Returns their trees by their targets.

    `init` is the container's first process, if it has pids of its own.
    """
    _put(_tmpfs(0o755), top)
    _fill_dev(top, plan, links)
    _fill_sys(top, plan.network)
    if limit := plan.memory_limit or plan.allocation.memory:
        _show_memory_limit(top, limit)
    with doing("mount /proc for the container", "the node hides parts of its own; add --pid host"):
        _put(init.answer() if init else _bind("/proc"), f"{top}/proc")
    if plan.is_filtered or plan.is_sandbox:
        _mask(top)
    return {
        "/dev": syscalls.clone_tree(os.open(f"{top}/dev", os.O_PATH)),
        "/proc": syscalls.clone_tree(os.open(f"{top}/proc", os.O_PATH)),
        "/sys": _bind(f"{top}/sys", read_only=True),
    }
