"""Makes a container's namespaces, and gives it its root. This runs in a child of the keeper's: see `build`."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from .. import launcher
from ..common import forks, kernel, syscalls
from ..common.errors import SdockerError
from ..common.forks import Answer, doing
from ..plan.model import Plan
from ..wire.helpers import Attachment, DriverSetup
from ..wire.operations import Trace
from . import fitting, namespaces, system, targets
from .lower import Lower, mount_overlay
from .namespaces import Namespaces

KINDS = {
    "mnt": syscalls.MOUNT_NAMESPACE,
    "ipc": syscalls.IPC_NAMESPACE,
    "net": syscalls.NETWORK_NAMESPACE,
    "uts": syscalls.UTS_NAMESPACE,
    "pid": syscalls.PID_NAMESPACE,
}
SET_INTERFACE_FLAGS, INTERFACE_IS_UP = 0x8914, 1


@dataclass(frozen=True)
class Order:
    plan: Plan
    attachments: Sequence[Attachment]
    driver: DriverSetup
    lower: Lower
    # The directory with the container's changes, at whose `root` the overlay is mounted on the stage.
    changes: str
    # The rest are descriptors. This one is a copy of the task's mount namespace, or None for the keeper's mounts.
    mounts: int | None
    # The user namespace in which the command appears as someone else.
    inner: int | None
    # The container's first process ends when the other end of this pipe closes.
    lifeline: int


@dataclass(frozen=True)
class Built:
    """It comes with descriptors: the root directory, one for each of `kinds`, and those for `inner` to enter too."""

    kinds: tuple[str, ...]
    warnings: tuple[str, ...]
    traces: dict[str, Trace]
    # The container's own directory that shows at HOME, if that is no mount.
    home: str


def _own_kinds(plan: Plan) -> tuple[str, ...]:
    is_own = {"ipc": not plan.host_ipc, "net": plan.network != "host", "uts": plan.hostname, "pid": not plan.host_pid}
    return ("mnt", *(kind for kind in is_own if is_own[kind]))


def root_tree(lower: Lower, changes: str) -> int:
    """For a child on the stage. Each upper directory is mounted once, as a second overlay on it would go stale."""
    root = f"{changes}/root"
    if not os.path.ismount(root):
        os.makedirs(root, exist_ok=True)
        mount_overlay(root, lower, changes)
    return syscalls.clone_tree(os.open(root, os.O_PATH), recursive=False)


def _set_up_namespaces(plan: Plan) -> None:
    if plan.hostname:
        socket.sethostname(plan.hostname)
    if plan.network != "host":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_IS_UP))
        # What leaves this network does so from the user's own sockets, so no low port can pass for root's.
        with contextlib.suppress(OSError):
            kernel.write("/proc/sys/net/ipv4/ip_unprivileged_port_start", b"0")


def _planned_trees(order: Order) -> dict[str, int]:
    trees = {}
    for each in (*order.driver.attachments, *order.attachments):
        if each.mount.kind in ("bind", "tmpfs"):
            with doing(f"mount {each.mount.source or each.mount.target}", "check its path, or its size"):
                trees[each.mount.target] = targets.tree_of(each)
    return trees


def _inner_namespaces(order: Order, own: int) -> list[int]:
    """Root inside can change only namespaces that were made in its own. The copy of the mounts has them locked."""
    if order.inner is None:
        return []
    syscalls.enter_namespace(order.inner, syscalls.USER_NAMESPACE)
    kinds = ("mnt", "uts") if order.plan.hostname else ("mnt",)
    syscalls.unshare(sum(KINDS[kind] for kind in kinds))
    return [os.open(kind, os.O_RDONLY, dir_fd=own) for kind in kinds]


def _assemble(order: Order, root: int) -> Answer:
    plan = order.plan
    own = os.open("/proc/self/ns", os.O_PATH)
    trees = _planned_trees(order)
    system_trees = system.make(order.changes, plan, order.driver.links)
    forks.forbid_imports()
    targets.attach(root, order.changes)
    os.fchdir(root)
    with doing("change to the container's root", "a node whose / is its initramfs can't; tell the admins"):
        syscalls.pivot_here()
    # From here on, whatever the image's links and files say, they lead only to what the command could reach too.
    fitted = fitting.Fitting(plan, targets.Targets(trees))
    fitted.system(system_trees)
    fitted.users()
    warnings = fitted.driver(order.driver, plan.image.name)
    fitted.mounts(order.attachments)
    # A target that was swapped for a link can put a mount on the root, which would pass for the container's own files.
    syscalls.enter_namespace(os.open("mnt", os.O_RDONLY, dir_fd=own))
    if os.stat("/").st_dev != os.fstat(root).st_dev:
        raise SdockerError("a mount's target has changed while the container started", "try again")
    if plan.read_only:
        syscalls.set_flags(root, add=syscalls.READ_ONLY, recursive=False)
    kinds = _own_kinds(plan)
    fds = [os.open("/", os.O_PATH), *(os.open(kind, os.O_RDONLY, dir_fd=own) for kind in kinds)]
    return Answer(Built(kinds, warnings, fitted.targets.traces, fitted.home), [*fds, *_inner_namespaces(order, own)])


def build(order: Order, spaces: Namespaces, channel: socket.socket) -> Answer:  # noqa: RET503, as exec does not return
    """If the container has pids of its own, a further child does the work, and then stays as its first process."""
    os.umask(0o022)
    if order.mounts is None:
        mounts = namespaces.copy_of_mounts(spaces.users)
    else:
        syscalls.enter_namespace(spaces.users, syscalls.USER_NAMESPACE)
        mounts = order.mounts
    syscalls.enter_namespace(spaces.stage)
    root = root_tree(order.lower, order.changes)
    syscalls.enter_namespace(mounts)
    with doing("make the container's namespaces"):
        syscalls.unshare(sum(KINDS[kind] for kind in _own_kinds(order.plan) if kind != "mnt"))
        _set_up_namespaces(order.plan)
    if order.plan.host_pid:
        return _assemble(order, root)
    if os.fork():
        os._exit(0)
    program = os.open(launcher.PROGRAM, os.O_PATH)
    forks.send(channel, _assemble(order, root))
    os.dup2(order.lifeline, 0)
    os.closerange(1, 3)
    os.execve(program, ["sdocker", "init"], {})
