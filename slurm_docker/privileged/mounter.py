"""The short-lived root helper that finishes a container's mounts, before any user code runs in it.

It gets handles, never host paths. It enters mount namespaces, so it is a process of its own, and
it imports all that it needs first: afterwards the files it sees are the user's or the image's.
"""

import contextlib
import errno
import json
import os
import re
import socket
import stat
import sys
from collections.abc import Iterator, Sequence

from ..common import mountinfo
from ..common.units import is_within
from ..wire import helpers, schema
from ..wire.helpers import Attachment, DeviceNode, MountJob
from . import syscalls

HANDLE = os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC
ANONYMOUS_VOLUME = re.compile(r".*/[0-9a-f]{64}/_data")


class Container:
    """The container's file tree, seen from inside its mount namespace."""

    def __init__(self, own_proc: int, uid: int, gid: int) -> None:
        self.own_proc, self.uid, self.gid = own_proc, uid, gid
        self.root = os.open("/", HANDLE)
        self.mounts = mountinfo.parse(self._read_proc("mountinfo"))
        # The only places where root may create anything: Docker deletes them with the container.
        self.own = {self.mount_id(self.root)} | {m.id for m in self.mounts if ANONYMOUS_VOLUME.fullmatch(m.root)}

    def _read_proc(self, name: str) -> bytes:
        with open(os.open(name, os.O_RDONLY, dir_fd=self.own_proc), "rb") as file:
            return file.read()

    def mount_id(self, fd: int) -> int:
        return int(self._read_proc(f"fdinfo/{fd}").split(b"mnt_id:")[1].split()[0])

    def disarm(self, devices: Sequence[DeviceNode]) -> None:
        """An image's device files would work once a task has left Docker's cgroup, so only /dev keeps its own."""
        syscalls.set_flags(self.root, add=syscalls.NO_DEV | syscalls.NO_SUID, propagation=syscalls.PRIVATE)
        for path, kind in (("/dev", "tmpfs"), ("/dev/pts", "devpts")):
            fd = os.open(path, HANDLE)
            if not any((m.id, m.point, m.kind, m.root) == (self.mount_id(fd), path, kind, "/") for m in self.mounts):
                raise OSError(errno.EPERM, f"the image has replaced {path}")
            syscalls.set_flags(fd, remove=syscalls.NO_DEV, recursive=False)
        for device in devices:
            self._allow(device)

    def _allow(self, device: DeviceNode) -> None:
        fd = os.open(device.path, HANDLE)
        status, mount_id = os.fstat(fd), self.mount_id(fd)
        if stat.S_IFMT(status.st_mode) != stat.S_IFMT(device.mode) or status.st_rdev != device.number:
            raise OSError(errno.EPERM, f"{device.path} is not the device that was planned")
        if mount_id == self.mount_id(os.open("/dev", HANDLE)):
            # CDI gives its device files to the container's user, whatever the host allows.
            os.chown(device.path, device.uid, device.gid)
            os.chmod(device.path, stat.S_IMODE(device.mode))
        elif any(m.id == mount_id and m.point == device.path for m in self.mounts):
            syscalls.set_flags(fd, remove=syscalls.NO_DEV, recursive=False)  # NVIDIA's hook binds the host's.

    @contextlib.contextmanager
    def _rights_for(self, directory: int) -> Iterator[bool]:
        """Root on the container's own layer; the caller everywhere else."""
        own = self.mount_id(directory) in self.own
        if not own:
            os.setegid(self.gid)
            os.seteuid(self.uid)
        try:
            yield own
        finally:
            os.seteuid(0)
            os.setegid(0)

    def _step(self, parent: int, name: str, as_file: bool) -> str | int:
        """A symlink's text, or a handle on the entry, which is created if missing."""
        with self._rights_for(parent) as own:
            try:
                return os.readlink(name, dir_fd=parent)
            except FileNotFoundError:
                with contextlib.suppress(FileExistsError):
                    if as_file:
                        os.mknod(name, stat.S_IFREG | 0o644, dir_fd=parent)
                    else:
                        os.mkdir(name, 0o755, dir_fd=parent)
                    if own:
                        os.chown(name, self.uid, self.gid, dir_fd=parent, follow_symlinks=False)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            return os.open(name, HANDLE, dir_fd=parent)

    def _open_up(self, fd: int, bits: int) -> None:
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode) and status.st_mode & bits != bits:
            os.chmod(f"fd/{fd}", stat.S_IMODE(status.st_mode) | bits, dir_fd=self.own_proc)

    def reach(self, path: str, as_file: bool) -> int:
        """Resolves a path one name at a time, so that no symlink or race can lead out of the container."""
        trail: list[tuple[str, int]] = [("", self.root)]
        names, links = path.split("/"), 0
        while names:
            name = names.pop(0)
            if name == ".." and len(trail) > 1:
                os.close(trail.pop()[1])
            if name in ("", ".", ".."):
                continue
            here = "/".join([*(entry[0] for entry in trail), name])
            if is_within(here, "/dev", "/proc") and not (here == "/dev" or is_within(here, "/dev/shm")):
                raise OSError(errno.EPERM, f"it leads to {here}")
            found = self._step(trail[-1][1], name, as_file and not any(names))
            if isinstance(found, int):
                trail.append((name, found))
                if self.mount_id(found) in self.own:
                    self._open_up(found, 0o055)  # People mount below /root, which images close.
            elif (links := links + 1) > 40:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            else:
                names[:0] = [".."] * len(trail) * found.startswith("/") + found.split("/")
        if [name for name, _ in trail] in ([""], ["", "dev"]):
            raise OSError(errno.EPERM, "it leads to / or /dev")
        for _, fd in trail[1:-1]:
            os.close(fd)
        return trail[-1][1]

    def add(self, attachment: Attachment, tree: int | None) -> None:
        mount = attachment.mount
        if mount.kind == "directory":
            # The caller's own FUSE mounts are closed even to us. The shim reports a directory that it can't enter.
            with contextlib.suppress(OSError):
                self.reach(mount.target, False)
            return
        target = self.reach(mount.target, attachment.is_file)
        if mount.kind == "scratch" and self.mount_id(target) in self.own:
            os.chown(f"fd/{target}", self.uid, self.gid, dir_fd=self.own_proc)
            self._open_up(target, 0o700)
            # A mount of its own stays writable under --read-only.
            tree = syscalls.clone_tree(target)
        if tree is None:
            options = {"uid": str(self.uid), "gid": str(self.gid), "mode": f"{mount.mode:o}"}
            tree = syscalls.new_tmpfs(options | ({"size": str(mount.size)} if mount.size else {}))
            _restrict(tree, attachment)
        try:
            syscalls.attach(tree, target)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOTDIR):
                raise OSError(error.errno, "one of source and target is a file, and the other a directory") from None
            raise


def _restrict(tree: int, attachment: Attachment) -> None:
    """Flags are only ever added. A clone starts as a peer of the host's mount, and an unmount would reach that."""
    mount = attachment.mount
    flags = syscalls.NO_SUID | syscalls.NO_DEV * (not attachment.is_device)
    flags |= syscalls.READ_ONLY * mount.read_only | syscalls.NO_EXEC * mount.no_exec
    syscalls.set_flags(tree, add=flags, propagation=syscalls.SLAVE if mount.follows_host else syscalls.PRIVATE)


@contextlib.contextmanager
def _doing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        os.write(2, f"can't {what}: {error.strerror}".encode(errors="replace"))
        os._exit(1)


def _cloned(attachment: Attachment, handle: int) -> int:
    with _doing(f"mount {attachment.mount.source}"):
        _restrict(tree := syscalls.clone_tree(handle), attachment)
    return tree


def _secured(job: MountJob, own_proc: int) -> Container:
    container = Container(own_proc, job.uid, job.gid)
    container.disarm(job.devices)
    if job.owns_root:
        # The top directory is Docker's own, and no part of the user's copy of the image.
        os.chown("/", job.uid, job.gid)
    if job.proc_options:
        syscalls.remount_proc(job.proc_options)
    return container


def _read_job(channel: socket.socket) -> MountJob:
    with channel.makefile("rb") as stream:
        table = json.load(stream)
    if table.get("version") != helpers.VERSION:
        sys.exit("sdocker has been upgraded, so an admin must restart sdockerd")
    return schema.load(MountJob, table)


def main() -> None:
    """Reads the job from stdin, a socket."""
    channel = socket.socket(fileno=0)
    _, fds, _, _ = socket.recv_fds(channel, 1, 253)
    if not fds:
        return
    job = _read_job(channel)
    caller_namespace, container_namespace, *handles = fds
    own_proc = os.open("/proc/self", os.O_PATH)
    sys.meta_path.clear()
    os.setgroups(job.groups)
    os.umask(0o022)

    with _doing("enter the task's mount namespace"):
        syscalls.enter_mount_namespace(caller_namespace)
    trees = [None if each.handle is None else _cloned(each, handles.pop(0)) for each in job.attachments]
    with _doing("secure the container's files"):
        syscalls.enter_mount_namespace(container_namespace)
        container = _secured(job, own_proc)
    for attachment, tree in zip(job.attachments, trees, strict=True):
        verb = "mount at" if attachment.mount.kind in ("bind", "tmpfs") else "create"
        with _doing(f"{verb} {attachment.mount.target} in the container"):
            container.add(attachment, tree)
    if job.read_only:
        with _doing("make the container read-only"):
            syscalls.set_flags(container.root, add=syscalls.READ_ONLY, recursive=False)
    os._exit(0)
