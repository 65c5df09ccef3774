"""Makes a container's namespaces, and gives it its root. This runs in a thread of the worker's: see `build`."""

import contextlib
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Sequence

from ..common import kernel, syscalls
from ..common.errors import SdockerError
from ..common.forks import Answer, doing
from ..common.frozen import dataclass
from ..plan.model import Plan
from ..wire import addresses, site
from ..wire.driver import Attachment, DriverSetup
from ..wire.operations import Trace
from . import fitting, namespaces, system, targets
from .lower import Stack, mount_overlay, tree_in
from .shims import Shim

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
    lower: Stack
    # The data images, by their targets.
    data: dict[str, Stack]
    # The directory with the container's changes, at whose `root` the overlay is mounted on the stage.
    changes: str
    # The rest are descriptors.
    stage: int
    # A copy of the task's mount namespace, or None for the keeper's mounts.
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
    # The node's number for its first process, if it has pids of its own.
    init: int = 0


def _own_kinds(plan: Plan) -> tuple[str, ...]:
    is_own = {"ipc": not plan.host_ipc, "net": plan.network != "host", "uts": plan.hostname, "pid": not plan.host_pid}
    return ("mnt", *(kind for kind in is_own if is_own[kind]))


def _root_tree(lower: Stack, changes: str) -> int:
    """Must be called on the stage. Each upper directory is mounted once, as a second overlay on it would go stale."""
    if lower.is_in_place:
        return syscalls.clone_tree(os.open(f"{lower.directory}/0", os.O_PATH), recursive=False)
    root = f"{changes}/root"
    if not os.path.ismount(root):
        os.makedirs(root, exist_ok=True)
        mount_overlay(root, lower, changes)
    return syscalls.clone_tree(os.open(root, os.O_PATH), recursive=False)


def bare_root(lower: Stack, changes: str) -> Answer:
    """Answers with a container's files, without its mounts."""
    return Answer(fds=[_root_tree(lower, changes)])


def _set_up_namespaces(plan: Plan) -> None:
    if plan.hostname:
        socket.sethostname(plan.hostname)
    if plan.network != "host":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_IS_UP))
        # What leaves this network does so from the user's own sockets, so no low port can pass for root's.
        with contextlib.suppress(OSError):
            kernel.write("/proc/sys/net/ipv4/ip_unprivileged_port_start", b"0")


def _data_trees(order: Order) -> dict[str, int]:
    trees = {}
    for mount in (each.mount for each in order.attachments if each.mount.image_path):
        syscalls.enter_namespace(order.stage)
        with doing(f"mount {mount.image_path} of {mount.source}", "`unsquashfs -l` lists what the file has"):
            trees[mount.target] = targets.restricted(tree_in(order.data[mount.target], mount.image_path), mount)
    return trees


def _as_found(attachment: Attachment, data: dict[str, int]) -> Attachment:
    """A data image is a file, and what is mounted of it is mostly a directory."""
    if not attachment.mount.image_path:
        return attachment
    return Attachment(attachment.mount, is_file=not stat.S_ISDIR(os.fstat(data[attachment.mount.target]).st_mode))


def _planned_trees(order: Order) -> dict[str, int]:
    trees = {}
    for each in (*order.driver.attachments, *order.attachments):
        if each.mount.kind in ("bind", "tmpfs") and not each.mount.image_path:
            with doing(f"mount {each.mount.source or each.mount.target}", "check its path, or its size"):
                trees[each.mount.target] = targets.tree_of(each)
    return trees


def _inner_namespaces(plan: Plan, copier: Shim, proc: int) -> list[int]:
    kinds = ("mnt", "uts") if plan.hostname else ("mnt",)
    with doing("make the namespaces of the container's user"):
        copier.order(sum(KINDS[kind] for kind in kinds), os.open(f"{copier.pid}/ns", os.O_PATH, dir_fd=proc))
        return [copier.answer() for _ in kinds]


def _keepers_places(changes: str) -> set[str]:
    """Returns the directories that hold the sockets of keepers and of the API, and other containers' files."""
    keepers_own = os.path.dirname(os.path.dirname(changes))
    above = os.path.dirname(keepers_own)
    # With no sdockerd, all of a user's keepers have their directories in one that is named for the user.
    is_users = os.path.basename(above) == os.path.basename(addresses.own_directory())
    return {site.RUN, addresses.own_directory(), above if is_users else keepers_own}


def _assemble(order: Order, root: int, data: dict[str, int], init: Shim | None, copier: Shim | None) -> Answer:
    plan = order.plan
    own = os.open("/proc/thread-self/ns", os.O_PATH)
    proc = os.open("/proc", os.O_PATH)
    trees = _planned_trees(order) | data
    attachments = [_as_found(each, data) for each in order.attachments]
    system_trees = system.make(order.changes, plan, order.driver.links, init)
    targets.attach(root, order.changes)
    os.fchdir(root)
    with doing("change to the container's root", "a node whose / is its initramfs can't; tell the admins"):
        syscalls.pivot_here()
    # From here on, whatever the image's links and files say, they lead only to what the command could reach too.
    fitted = fitting.Fitting(plan, targets.Targets(trees))
    fitted.system(system_trees)
    fitted.users()
    warnings = fitted.driver(order.driver, plan.image.name)
    fitted.mounts(attachments, hidden=_keepers_places(order.changes))
    # A target that was swapped for a link can put a mount on the root, which would pass for the container's own files.
    syscalls.enter_namespace(os.open("mnt", os.O_RDONLY, dir_fd=own))
    if os.stat("/").st_dev != os.fstat(root).st_dev:
        raise SdockerError("a mount's target has changed while the container started", "try again")
    if plan.has_setuid:
        syscalls.set_flags(root, remove=syscalls.NO_SUID, recursive=False)
    if plan.read_only:
        syscalls.set_flags(root, add=syscalls.READ_ONLY, recursive=False)
    kinds = _own_kinds(plan)
    names = ("pid_for_children" if kind == "pid" else kind for kind in kinds)
    fds = [os.open("/", os.O_PATH), *(os.open(name, os.O_RDONLY, dir_fd=own) for name in names)]
    if copier:
        fds += _inner_namespaces(plan, copier, proc)
    return Answer(Built(kinds, warnings, fitted.targets.traces, fitted.home, init.pid if init else 0), fds)


def build(order: Order) -> Answer:
    plan = order.plan
    mounts = namespaces.copy_of_mounts() if order.mounts is None else order.mounts
    syscalls.enter_namespace(order.stage)
    root = _root_tree(order.lower, order.changes)
    data = _data_trees(order)
    syscalls.enter_namespace(mounts)
    # These are started now, while the shim's path still leads to the node's file. Their root changes with ours.
    init = copier = None
    with contextlib.ExitStack() as shims:
        with doing("make the container's namespaces"):
            syscalls.unshare(sum(KINDS[kind] for kind in _own_kinds(plan) if kind not in ("mnt", "pid")))
            _set_up_namespaces(plan)
            syscalls.pass_on_right_to_mount()
            if order.inner is not None:
                copier = shims.enter_context(Shim(["copy"], order.inner))
            if not plan.host_pid:
                syscalls.unshare(syscalls.PID_NAMESPACE)
                init = shims.enter_context(Shim(["init"], order.lifeline))
        return _assemble(order, root, data, init, copier)
