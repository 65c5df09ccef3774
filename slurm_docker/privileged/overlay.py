"""Mounts a container's root file system: an overlay of its changes on an image's layers, or on a mounted file.

The parts are put together on a stage, which is a tmpfs in a mount namespace of the helper's own. So the node's mounts
never change, and an overlay lasts only as long as something uses it.
"""

import collections
import contextlib
import os
import subprocess
from collections.abc import Sequence

from ..common.errors import SdockerError
from ..wire.helpers import Layers, Lower, MakeOwnerLayer, MountedFiles
from ..wire.values import Identity, IdMaps
from . import children, syscalls

STAGE = "/run/sdocker"
HINT = "tell the admins; images.work_directory in the policy must be on a local disk, such as ext4 or XFS"


def _attach(tree: int, name: str) -> None:
    os.makedirs(name, exist_ok=True)
    syscalls.attach(tree, os.open(name, os.O_PATH))


def _clone(path: str) -> int:
    return syscalls.clone_tree(os.open(path, os.O_PATH | os.O_DIRECTORY), recursive=False)


def private_clone(path: str) -> int:
    """An image's device files and setuid programs are dead in it, as a user's process may get to stand in it."""
    syscalls.set_flags(tree := _clone(path), add=syscalls.NO_SUID | syscalls.NO_DEV, propagation=syscalls.PRIVATE)
    return tree


def _enter_new_stage() -> None:
    syscalls.unshare(syscalls.MOUNT_NAMESPACE)
    syscalls.set_flags(os.open("/", os.O_PATH), propagation=syscalls.SLAVE)
    _attach(syscalls.new_file_system("tmpfs", {"mode": "755"}), STAGE)
    os.chdir(STAGE)
    for name in ("empty", "changes", "root"):
        os.mkdir(name)


def stage_files(trees: Sequence[int]) -> int:
    """Returns the mount namespace that keeps a user's FUSE mounts for later overlays."""
    _enter_new_stage()
    for index, tree in enumerate(trees):
        syscalls.set_flags(tree, add=syscalls.NO_SUID | syscalls.NO_DEV | syscalls.READ_ONLY)
        _attach(tree, str(index))
    return os.open("/proc/self/ns/mnt", os.O_RDONLY)


def _prepared_changes(directory: str, uid: int, gid: int) -> tuple[int, str]:
    """The directory's tree, and the overlay's options for it. Each mount has a work directory of its own."""
    work = f"work-{os.urandom(6).hex()}"
    os.makedirs(directory, exist_ok=True)
    for name in ("upper", work):
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"{directory}/{name}")
            os.chown(f"{directory}/{name}", uid, gid)
    # These files don't outlast a crash of the node, so no fsync and no unmount needs to wait for the disk.
    return private_clone(directory), f",upperdir=changes/upper,workdir=changes/{work},index=off,volatile"


def _mounted(count: int, options: str) -> int:
    # An overlay needs two directories, and an image may have no layer at all.
    syscalls.mount_overlay("root", f"lowerdir={':'.join([*map(str, range(count)), 'empty'])}{options}")
    return _clone("root")


def _on_layers(layers: Layers, changes: int | None, options: str) -> int:
    trees = [*map(private_clone, layers.directories)]
    if layers.ids:
        namespace = children.user_namespace(layers.ids)
        for tree in trees:
            syscalls.map_ids(tree, namespace)
    _enter_new_stage()
    for index, tree in enumerate(trees):
        _attach(tree, str(index))
    if changes is not None:
        _attach(changes, "changes")
    return _mounted(len(trees), f"{options},metacopy=on")


def _on_files(files: MountedFiles, user: Identity, changes: int | None, options: str) -> int:
    """The user mounts this one, so whatever the files' servers answer, it is used with only the user's rights."""

    def mount() -> children.Answer:
        children.become(user, files.user_namespace)
        with children.doing("mount the container's files", HINT):
            syscalls.unshare(syscalls.MOUNT_NAMESPACE)
            # Until its server has been asked, a FUSE mount's top has no owner and no mode.
            os.stat("0")
            return children.Answer(fds=[_mounted(len(files.servers), f"{options},userxattr")])

    syscalls.enter_namespace(files.mount_namespace)
    syscalls.unshare(syscalls.MOUNT_NAMESPACE)
    os.chdir(STAGE)
    if changes is not None:
        _attach(changes, "changes")
    (tree,) = children.call(mount, files.user_namespace).fds
    return tree


def mount(lower: Lower, user: Identity, directory: str = "") -> int:
    """Returns a detached tree, which is read-only without a directory for its changes. Leaves us on the stage."""
    with children.doing("mount the container's files", HINT):
        changes, options = _prepared_changes(directory, user.uid, user.gid) if directory else (None, "")
        if lower.files:
            tree = _on_files(lower.files, user, changes, options)
        else:
            tree = _on_layers(lower.layers or Layers(()), changes, options)
        syscalls.set_flags(tree, add=syscalls.NO_SUID | syscalls.NO_DEV, propagation=syscalls.PRIVATE)
    return tree


def of_container(mount_namespace: int) -> int:
    """A running container's own files, without what is mounted on them. Leaves us in that container."""
    with children.doing("reach the container's files", "try again"):
        syscalls.enter_namespace(mount_namespace)
        syscalls.set_flags(tree := private_clone("/"), remove=syscalls.READ_ONLY)
    return tree


def with_changes(lower: Lower, user: Identity, directory: str, sibling: int | None) -> int:
    """`sibling` is the mount namespace of a container that has them mounted. A second overlay would go stale."""
    return mount(lower, user, directory) if sibling is None else of_container(sibling)


def can_map_ids(directory: str) -> bool:
    """That takes user namespaces, Linux 5.19, and a file system that allows it."""
    try:
        _on_layers(Layers((directory,), IdMaps(((0, 1, 1),), ((0, 1, 1),))), None, "")
    except (OSError, SdockerError):
        return False
    return True


def _find(arguments: Sequence[str]) -> collections.Counter[bytes]:
    """How often it prints each line."""
    with subprocess.Popen(["find", ".", *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as find:
        lines = collections.Counter(find.stdout or ())
    if find.returncode:
        raise SdockerError("can't give the image's files one owner", "is Docker's disk full? Tell the admins")
    return lines


def make_owner_layer(job: MakeOwnerLayer) -> None:
    """An id mapping can't merge owners. So the others' files get an entry with no content in a layer on top.

    Nobody else can reach this overlay, no link is followed, and no file is opened. The layer's top has the owner.
    """
    with children.doing("mount the image's layers", HINT):
        changes, options = _prepared_changes(job.directory, 0, 0)
        os.fchdir(_on_layers(job.layers, changes, options))
    uid, gid = job.owner or map(int, _find(["-printf", r"%U:%G\n"]).most_common(1)[0][0].split(b":"))
    others = ["!", "(", "-uid", str(uid), "-gid", str(gid), ")"]
    _find([*others, "-exec", "chown", "--no-dereference", f"+{uid}:+{gid}", "{}", "+"])
