"""The mount helper: a root process that forks once for each job, since a job enters namespaces and gives up rights.

It imports all that it needs first, as later the files that it sees are the user's or the image's.
"""

import fcntl
import os
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any

from ..common import names, programs, streams
from ..common.frozen import replace
from ..plan import ids
from ..privileged import children, mounter, overlay, syscalls
from ..privileged.children import Answer, doing
from ..store import layering
from ..wire import helpers as jobs
from ..wire import protocol, schema
from . import fitting

# squashfuse takes an owner of 0 for none.
ONE_OWNER = 1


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
    users = children.user_namespace(job.ids or ids.maps(ONE_OWNER, ONE_OWNER, user), user)
    options = [] if job.ids else ["-o", f"uid={ONE_OWNER},gid={ONE_OWNER}"]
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
        layers = [layering.of_file(f"/proc/self/fd/{file}", [file]) for file in reversed(job.files)]
        archive = layering.Merge(layers, True, layering.UNLIMITED).archive(lambda info: not info.isdev())
        argv = ["tar", "--extract", "--preserve-permissions", "--no-same-owner"]
        for _ in programs.output(argv, "is the node's disk full?", streams.gathered(archive)):
            pass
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


def _renumber(received: dict[int, int]) -> None:
    """Gives each descriptor the number that it has in sdockerd."""
    above = max([2, *received, *received.values()]) + 1
    moved = {number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, above) for number, fd in received.items()}
    protocol.close_all([*received.values()])
    for number, fd in moved.items():
        os.dup2(fd, number, inheritable=False)
        os.close(fd)


def _work(channel: socket.socket) -> Answer:
    # With its children in a group, so that sdockerd can end them all.
    os.setpgid(0, 0)
    protocol.send(channel, protocol.Done(os.getpid()), [pidfd := os.pidfd_open(os.getpid())])
    os.close(pidfd)
    received: dict[int, int] = {}
    while (frame := children.receive(channel)).holds(jobs.Descriptors):
        received |= zip(schema.load(jobs.Descriptors, frame.body).numbers, frame.fds, strict=True)
    _renumber(received)
    kind = next(filter(frame.holds, HANDLERS))
    return HANDLERS[kind](frame.request(kind)) or Answer()


def main() -> None:
    """Each message on stdin, a socket, brings the channel for one job."""
    os.umask(0o022)
    # A job may be moved into a step, all of whose processes Slurm can signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while fds := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # The channel is our stdin's successor, so that no descriptor of sdockerd's can have its number.
            os.dup2(fds[0], 0, inheritable=False)
            protocol.close_all(fds)
            children.answer_and_exit(requests, _work)
        protocol.close_all(fds)
