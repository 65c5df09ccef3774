"""The mount helper: a root process that forks once for each job, since a job enters namespaces and gives up rights.

It imports all that it needs first, as later the files that it sees are the user's or the image's.
"""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

from ..common.errors import SdockerError
from ..plan import ids
from ..privileged import children, mounter, overlay, syscalls
from ..privileged.children import Answer, doing
from ..wire import helpers as jobs
from ..wire import protocol, schema
from . import fitting

# squashfuse takes an owner of 0 for none.
ONE_OWNER = 1


def _program(name: str, package: str) -> str:
    if program := shutil.which(name):
        return program
    raise SdockerError(f"{name} is not installed on {os.uname().nodename}", f"ask the admins for the package {package}")


def _run_as_user(caller: jobs.Caller, directory: int, argv: Sequence[str], **options: Any) -> Answer:
    """Its result is the program's status and last complaint. `users` is a user namespace to run it in."""
    users, handles = options.pop("users", None), (*options.get("pass_fds", ()), options.get("stdout"))

    def run() -> Answer:
        syscalls.enter_namespace(caller.mount_namespace)
        os.fchdir(directory)
        children.become(caller.identity, users, caller.hard_limits)
        done = subprocess.run(argv, stderr=subprocess.PIPE, check=False, **options)
        return Answer((done.returncode, done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:400]))

    return children.call(run, caller.mount_namespace, directory, users, *handles)


def _serve_file(caller: jobs.Caller, users: int, file: int, options: Sequence[str]) -> tuple[int, int]:
    """Returns the mount, and its server's pidfd."""

    def serve(channel: socket.socket) -> Answer:
        syscalls.enter_namespace(caller.mount_namespace)
        children.become(caller.identity, users, caller.hard_limits)
        program = _program("squashfuse_ll", "squashfuse")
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


def _unpack_file(job: jobs.UnpackFile) -> Answer:
    os.makedirs(job.directory)
    os.chown(job.directory, job.caller.identity.uid, job.caller.identity.gid)
    argv = [_program("rdsquashfs", "squashfs-tools-ng"), "--quiet", "--chmod", "--set-times", "--no-dev", "--no-sock"]
    argv += ["--unpack-path=/", f"/proc/self/fd/{job.file}"]
    return _run_as_user(job.caller, os.open(job.directory, os.O_PATH), argv, pass_fds=[job.file])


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


def _write_archive(job: jobs.WriteArchive) -> Answer:
    argv = [_program("tar", "tar"), "--create", "--numeric-owner", "--format=pax", "--warning=none", "."]
    node = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    tree = overlay.with_changes(job.lower, job.caller.identity, job.directory, job.sibling)
    syscalls.enter_namespace(node)
    return _run_as_user(job.caller, tree, argv, users=job.user_namespace, stdout=job.output)


HANDLERS: dict[type, Callable[[Any], Answer | None]] = {
    jobs.MakeUserNamespace: lambda job: Answer(fds=[children.user_namespace(job.ids, job.owner)]),
    jobs.TryIdMapping: lambda job: Answer(overlay.can_map_ids(job.directory)),
    jobs.MakeOwnerLayer: overlay.make_owner_layer,
    jobs.MountFiles: _mount_files,
    jobs.UnpackFile: _unpack_file,
    jobs.ReadImage: _read_image,
    jobs.Assemble: lambda job: mounter.assemble(job, fitting.fit),
    jobs.WriteArchive: _write_archive,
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
