"""The mount helper: a root process that forks once for each job, since a job enters namespaces and gives up rights.

It imports all that it needs first, as later the files that it sees are the user's or the image's.
"""

import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from ..common import names, programs
from ..common.frozen import replace
from ..plan import ids
from ..privileged import children, forkserver, mounter, overlay, syscalls
from ..privileged.children import Answer, doing
from ..store import squashfs
from ..store.attributes import MOUNTING_USER
from ..wire import helpers as jobs
from ..wire import protocol
from . import fitting


def _enter_tasks_mounts(caller: jobs.Caller) -> None:
    """So that a process that the user can look into sees only what the task sees."""
    proc = syscalls.clone_tree(os.open("/proc", os.O_PATH))
    syscalls.enter_namespace(caller.mount_namespace)
    # Programs get their files as /proc/self/fd/N. A job with pids of its own can't see us, nor we ourselves there.
    if not os.path.exists("/proc/self"):
        syscalls.unshare(syscalls.MOUNT_NAMESPACE)
        syscalls.set_flags(os.open("/", os.O_PATH), propagation=syscalls.SLAVE)
        syscalls.set_flags(proc, propagation=syscalls.PRIVATE)
        syscalls.attach(proc, os.open("/proc", os.O_PATH))
    os.close(proc)


def _serve_file(caller: jobs.Caller, users: int, file: int, options: Sequence[str]) -> tuple[int, int]:
    """Returns the mount, and its server's pidfd."""

    def serve(channel: socket.socket) -> Answer:
        _enter_tasks_mounts(caller)
        children.become(caller.identity, users, caller.hard_limits)
        program = programs.require("squashfuse_ll")
        with doing("use FUSE"):
            syscalls.unshare(syscalls.MOUNT_NAMESPACE)
            device = os.open("/dev/fuse", os.O_RDWR)
            owner = {"user_id": str(os.getuid()), "group_id": str(os.getgid())}
            tree = syscalls.new_file_system(
                "fuse", {"fd": str(device), "rootmode": "40000", "allow_other": None, "ro": None, **owner}
            )
        for fd in (device, file):
            os.set_inheritable(fd, True)
        # It ends when the last overlay on it has gone. It outlives us, and Slurm's SIGTERM, which is blocked.
        syscalls.set_process_option(syscalls.DEATH_SIGNAL, 0)
        os.setsid()
        protocol.send(channel, protocol.Done(), [tree])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execv(program, [program, "-f", *options, f"/proc/self/fd/{file}", f"/dev/fd/{device}"])

    with children.forked(serve, caller.mount_namespace, users, file) as server:
        (tree,) = children.receive(server.channel).fds
    return tree, os.pidfd_open(server.pid)


def _mount_files(job: jobs.MountFiles) -> Answer:
    user = job.caller.identity
    users = children.user_namespace(job.ids or ids.maps(MOUNTING_USER, MOUNTING_USER, user), user)
    options = [] if job.ids else ["-o", f"uid={MOUNTING_USER},gid={MOUNTING_USER}"]
    trees, servers = zip(*(_serve_file(job.caller, users, file, options) for file in job.files), strict=True)
    with doing("keep the file's mount"):
        return Answer(fds=[overlay.stage_files(trees), users, *servers])


def _unpack_files(job: jobs.UnpackFiles) -> Answer:
    caller = job.caller
    os.makedirs(os.path.dirname(job.directory), 0o700, exist_ok=True)
    os.mkdir(job.directory)
    os.chown(job.directory, caller.identity.uid, caller.identity.gid)
    # The user can reach tar's directory through /proc. From the top of a clone, `..` leads nowhere.
    directory = overlay.private_clone(job.directory)

    def unpack() -> Answer:
        _enter_tasks_mounts(caller)
        os.fchdir(directory)
        children.become(caller.identity, None, caller.hard_limits)
        squashfs.unpack([squashfs.source(f"/proc/self/fd/{file}", [file]) for file in reversed(job.files)], ".")
        return Answer()

    mounter.forbid_imports()
    return children.call(unpack, caller.mount_namespace, directory, *job.files)


def _read_image(job: jobs.ReadImage) -> Answer:
    if job.container is None:
        tree = overlay.mount(job.lower or jobs.Lower(), job.caller.identity)
    else:
        tree = overlay.of_container(job.container)

    def read() -> Answer:
        os.fchdir(tree)
        os.chroot(".")
        children.become(job.caller.identity)
        return Answer(fitting.read_facts(job.user))

    mounter.forbid_imports()
    return children.call(read, tree)


def _take_over(job: jobs.TakeOver) -> Answer:
    changes = overlay.private_clone(f"{job.directory}/upper")

    def chown() -> Answer:
        os.fchdir(changes)
        children.become(job.caller.identity, job.user_namespace)
        # The marks for deleted files are character devices, which belong to whoever mounted the overlay.
        argv = ["find", ".", "!", "-uid", "0", "!", "-type", "c"]
        argv += ["-execdir", "chown", "--no-dereference", "+0:+0", "{}", "+"]
        for _ in programs.output(argv, "run this step as root inside"):
            pass
        return Answer()

    return children.call(chown, changes, job.user_namespace)


def _open_tree(job: jobs.OpenTree) -> Answer:
    return Answer(fds=[overlay.with_changes(job.lower, job.caller.identity, job.directory, job.sibling)])


def _look_up(job: jobs.LookUp) -> Answer:
    name, home = names.user(job.identity.uid)
    groups = tuple((number, names.group(number)) for number, _ in job.identity.group_names)
    return Answer(replace(job.identity, name=name, home=home, group_names=groups))


HANDLERS: dict[type, Callable[[Any], Answer | None]] = {
    jobs.MakeUserNamespace: lambda job: Answer(fds=[children.user_namespace(job.ids, job.owner, job.parent)]),
    jobs.LookUp: _look_up,
    jobs.TryIdMapping: lambda job: Answer(overlay.can_map_ids(job.directory)),
    jobs.MakeOwnerLayer: overlay.make_owner_layer,
    jobs.MountFiles: _mount_files,
    jobs.UnpackFiles: _unpack_files,
    jobs.ReadImage: _read_image,
    jobs.Assemble: lambda job: mounter.assemble(job, fitting.fit),
    jobs.TakeOver: _take_over,
    jobs.OpenTree: _open_tree,
}


def main() -> None:
    forkserver.serve(HANDLERS)
