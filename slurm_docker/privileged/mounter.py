"""Root's part in giving a sandbox its root and its mounts, before any user code runs in it.

Root clones trees and attaches them. It never resolves a path in the image, nor one of the user's: the sources come as
handles, and a child that runs as the user finds or creates each target, and hands that over too.
"""

import errno
import os
import posixpath
import socket
import stat
import sys
from collections.abc import Callable, Mapping, Sequence

from ..common.errors import SdockerError
from ..common.units import is_within
from ..plan.model import GENERATED, NETWORK_FILES, SYSTEM_MOUNTS
from ..wire import protocol, schema
from ..wire.helpers import SYSTEM, Assemble, Attach, Attachment
from ..wire.values import Identity, Mount
from . import children, overlay, syscalls
from .children import Answer, doing


def _restricted(tree: int, mount: Mount, is_device: bool = False) -> int:
    """Flags are only ever added. A clone starts as a peer of the host's mount, and an unmount would reach that."""
    flags = syscalls.NO_SUID | syscalls.NO_DEV * (not is_device)
    flags |= syscalls.READ_ONLY * mount.read_only | syscalls.NO_EXEC * mount.no_exec
    syscalls.set_flags(tree, add=flags, propagation=syscalls.SLAVE if mount.follows_host else syscalls.PRIVATE)
    return tree


def _tmpfs(mount: Mount, user: Identity) -> int:
    options: dict[str, str | None] = {"uid": str(user.uid), "gid": str(user.gid), "mode": f"{mount.mode:o}"}
    with doing(f"make a tmpfs for {mount.target}", "check its size"):
        tree = syscalls.new_file_system("tmpfs", options | ({"size": str(mount.size)} if mount.size else {}))
        return _restricted(tree, mount)


def _bind(attachment: Attachment) -> int:
    mount = attachment.mount
    with doing(f"mount {mount.source}", "it must be in the task's own mount namespace"):
        handle = os.open(mount.source, os.O_PATH) if attachment.handle is None else attachment.handle
        return _restricted(syscalls.clone_tree(handle), mount, attachment.is_device)


def site_trees(attachments: Sequence[Attachment], user: Identity) -> dict[str, int]:
    """Those that come with no handle, by their targets."""
    binds = {
        each.mount.target: _bind(each) for each in attachments if each.mount.kind == "bind" and each.handle is None
    }
    return binds | {each.mount.target: _tmpfs(each.mount, user) for each in attachments if each.mount.kind == "tmpfs"}


def _planned_trees(job: Assemble) -> dict[str, int]:
    """By their targets. Leaves us in the task's mount namespace."""
    trees = site_trees([*job.driver.attachments, *job.attachments], job.caller.identity)
    syscalls.enter_namespace(job.caller.mount_namespace)
    return trees | {each.mount.target: _bind(each) for each in job.attachments if each.handle is not None}


def _device_trees(paths: Sequence[str], user: Identity) -> dict[str, int]:
    """The task's own files, so their modes and ACLs hold inside. The user's rights must be enough to find them."""
    trees = {}
    os.setgroups(user.groups)
    os.setegid(user.gid)
    for path in paths:
        with doing(f"reach the device {path}"):
            os.seteuid(user.uid)
            handle = os.open(path, os.O_PATH)
            os.seteuid(0)
            if stat.S_IFMT(os.fstat(handle).st_mode) not in (stat.S_IFCHR, stat.S_IFBLK):
                raise OSError(errno.ENODEV, "it is no device")
            trees[path] = _restricted(syscalls.clone_tree(handle), Mount("bind", path), is_device=True)
    os.setegid(0)
    return trees


def _fill_dev(job: Assemble, devices: Mapping[str, int]) -> None:
    """In the sandbox, while it is still blank."""
    user = job.caller.identity
    for path, tree in devices.items():
        os.makedirs(posixpath.dirname(path), exist_ok=True)
        if not os.path.lexists(path):
            # A listing shows the type of the file that is covered.
            os.mknod(path, stat.S_IFMT(os.fstat(tree).st_mode), os.fstat(tree).st_rdev)
        syscalls.attach(tree, os.open(path, os.O_PATH))
    for path, text in job.driver.links:
        if is_within(path, "/dev") and posixpath.normpath(posixpath.join(posixpath.dirname(path), text)) in devices:
            os.makedirs(posixpath.dirname(path), exist_ok=True)
            os.symlink(text, path)
    syscalls.detach("/dev/shm")
    syscalls.attach(_tmpfs(Mount("tmpfs", "/dev/shm", size=job.shm_size), user), os.open("/dev/shm", os.O_PATH))
    os.mkdir(GENERATED)
    for path in NETWORK_FILES:
        with open(path, "rb") as dockers, open(f"{GENERATED}/{posixpath.basename(path)}", "xb") as copy:
            copy.write(dockers.read())
            os.fchown(copy.fileno(), user.uid, user.gid)
    os.chown(GENERATED, user.uid, user.gid)


def _swap_root(root: int) -> dict[str, int]:
    """Returns the trees that Docker made, by their names."""
    syscalls.set_flags(os.open("/", os.O_PATH), propagation=syscalls.PRIVATE)
    trees = {SYSTEM + path: syscalls.clone_tree(os.open(path, os.O_PATH)) for path in SYSTEM_MOUNTS}
    syscalls.attach(root, os.open("/dev", os.O_PATH))
    os.fchdir(root)
    syscalls.pivot_here()
    return trees


def _attach_on_request(channel: socket.socket, trees: dict[str, int]) -> object:
    """Until the child is done. The kernel takes only a source or a target that is in this mount namespace."""
    while (frame := children.receive(channel)).holds(Attach):
        name, number = frame.request(Attach).name, 0
        try:
            syscalls.attach(trees.pop(name) if name else syscalls.clone_tree(frame.fds[0]), frame.fds[-1])
        except OSError as error:
            number = error.errno or errno.EINVAL
        protocol.close_all(frame.fds)
        protocol.send(channel, protocol.Done(number))
    return schema.load(protocol.Done, frame.body).result


def forbid_imports() -> None:
    """From here on, a module would be looked for among the user's files, or the image's."""
    sys.meta_path.clear()


def assemble(job: Assemble, fit: Callable[[Assemble, socket.socket], object]) -> Answer:
    """`fit` is the user's part. Its result is ours."""
    user, node = job.caller.identity, os.open("/proc/self/ns/mnt", os.O_RDONLY)
    root = overlay.with_changes(job.lower, user, job.directory, job.sibling)
    forbid_imports()
    syscalls.enter_namespace(node)
    trees = _planned_trees(job)
    devices = _device_trees(job.devices, user)
    with doing("give the sandbox its root"):
        syscalls.enter_namespace(job.sandbox)
        _fill_dev(job, devices)
        if job.proc_options:
            syscalls.remount_proc(job.proc_options)
        trees |= _swap_root(root)

    def as_user(channel: socket.socket) -> Answer:
        children.become(user, job.user_namespace)
        return Answer(fit(job, channel))

    with children.forked(as_user, job.user_namespace) as child:
        result = _attach_on_request(child.channel, trees)
    # A target that was swapped for a link can put a mount on the root, which would pass for the container's own files.
    syscalls.enter_namespace(job.sandbox)
    if os.stat("/").st_dev != os.fstat(root).st_dev:
        raise SdockerError("a mount's target has changed while the container started", "try again")
    if any(name.startswith(SYSTEM) for name in trees):
        raise SdockerError("the container lacks /dev, /proc or /sys", "try again")
    if job.read_only:
        with doing("make the container read-only"):
            syscalls.set_flags(root, add=syscalls.READ_ONLY, recursive=False)
    return Answer(result)
