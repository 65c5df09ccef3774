"""Learns who is asking, and from which job, from the kernel alone. Every request passes through `Caller`."""

import fcntl
import functools
import os
import resource
import select
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ..common import kernel, names
from ..common.errors import OutsideJob, SdockerError
from ..slurm.cgroups import Cgroup, Place, locate, of_membership
from . import users

SO_PEERPIDFD = 77
NS_GET_USERNS = 0xB701
NS_GET_OWNER_UID = 0xB704
WHOLE_MAP = ["0", "0", str(2**32 - 1)]
LIMIT_COUNT = 16


class Credentials(NamedTuple):
    pid: int
    uid: int
    gid: int


class Account(NamedTuple):
    name: str
    # Empty for a user whom the name service doesn't know.
    home: str


def credentials(client: socket.socket) -> Credentials:
    """Returns the ids that the process had when it connected."""
    return Credentials(*struct.unpack("=iII", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))


def open_peer(client: socket.socket) -> int:
    """Returns a pidfd for the process that connected."""
    try:
        return client.getsockopt(socket.SOL_SOCKET, SO_PEERPIDFD)
    except OSError:
        # Before Linux 6.5. A reused pid is caught when its ids are compared with the socket's.
        return os.pidfd_open(credentials(client).pid)


def _own_cgroups() -> list[Cgroup]:
    return of_membership(os.fsdecode(kernel.read("/proc/self/cgroup")))


def join_cgroups(wanted: Sequence[Cgroup]) -> None:
    """Moves this process, which has one thread. By v1's `tasks` it is spared a wait for an RCU grace period."""
    own = _own_cgroups()
    for cgroup in wanted:
        if cgroup not in own:
            kernel.write(f"{cgroup.directory}/{'tasks' if cgroup.controllers else 'cgroup.procs'}", b"0")
    # A user may have renamed a cgroup of their own.
    if _own_cgroups() != [*wanted]:
        raise SdockerError("the job's cgroups changed while sdockerd entered them", "try again")


class Caller:
    """A process that has passed the check.

    A pid can be reused, so every reading is followed by a look at the pidfd, which can't.
    """

    def __init__(self, connected: Credentials, pidfd: int) -> None:
        self.pid, self.uid, self.gid = connected
        self._pidfd = pidfd
        self.groups = self.verify()
        # None if it is in ours.
        self.user_namespace = self._open_namespace("user")
        if self.user_namespace is not None and not self._is_like_slurms(self.user_namespace):
            raise SdockerError("this process is in a user namespace", "run sdocker outside containers and `unshare`")

    def confirm(self) -> None:
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        if poller.poll(0):
            raise ProcessLookupError

    def read(self, name: str) -> str:
        try:
            return os.fsdecode(kernel.read(f"/proc/{self.pid}/{name}"))
        finally:
            self.confirm()

    def verify(self) -> tuple[int, ...]:
        """Returns its groups. It could have connected, and then executed a setuid program with other groups."""
        lines = (line.partition(":") for line in self.read("status").split("\n"))
        status = {key: value.split() for key, _, value in lines}
        if set(status["Uid"]) != {str(self.uid)} or set(status["Gid"]) != {str(self.gid)}:
            raise SdockerError("this process has changed its identity", "run sdocker outside setuid programs")
        return tuple(sorted(set(map(int, status["Groups"]))))

    def _open_namespace(self, kind: str) -> int | None:
        """Returns None if it is also ours."""
        try:
            fd = os.open(f"/proc/{self.pid}/ns/{kind}", os.O_RDONLY)
        except FileNotFoundError:
            # A process that is ending loses these before its pidfd says so.
            raise ProcessLookupError from None
        self.confirm()
        if os.path.samestat(os.fstat(fd), os.stat(f"/proc/self/ns/{kind}")):
            os.close(fd)
            return None
        return fd

    def _is_like_slurms(self, namespace: int) -> bool:
        """Slurm's namespace/linux gives a job a user namespace that is root's, with every id as on the node."""
        is_roots = fcntl.ioctl(namespace, NS_GET_OWNER_UID, b"\xff" * 4) == bytes(4)
        return is_roots and self.read("uid_map").split() == WHOLE_MAP and self.read("gid_map").split() == WHOLE_MAP

    def roots_namespace(self, kind: str) -> int | None:
        """Returns its namespace of this kind, or None if that is ours. One that a user owns is refused."""
        namespace = self._open_namespace(kind)
        if namespace is None:
            return None
        allowed = [os.stat("/proc/self/ns/user")]
        if self.user_namespace is not None:
            allowed.append(os.fstat(self.user_namespace))
        with open(fcntl.ioctl(namespace, NS_GET_USERNS), "rb") as owner:
            if not any(os.path.samestat(os.fstat(owner.fileno()), each) for each in allowed):
                raise SdockerError(f"this process is in a {kind} namespace of a user's", "run sdocker outside it")
        return namespace

    @functools.cached_property
    def cgroups(self) -> list[Cgroup]:
        return of_membership(self.read("cgroup"))

    def place(self) -> Place:
        place = locate(self.cgroups)
        if place is None:
            raise OutsideJob
        return place

    def limits(self) -> list[tuple[int, int]]:
        """Returns its soft and hard resource limits, in the kernel's order."""
        rows = [line[26:].split() for line in self.read("limits").splitlines()[1 : LIMIT_COUNT + 1]]
        return [(_limit(row[0]), _limit(row[1])) for row in rows]

    def account(self) -> Account:
        """With nss_slurm only a job's processes can look its user up. The caller's word won't do: ranges go by name."""
        account = Account(*names.user(self.uid))
        if account.home or not locate(self.cgroups):
            return account

        def look_up() -> bytes:
            join_cgroups(self.cgroups)
            return os.fsencode("\0".join(names.user(self.uid)))

        return Account(*os.fsdecode(users.in_fork(look_up)).split("\0"))


def _limit(text: str) -> int:
    return resource.RLIM_INFINITY if text == "unlimited" or int(text) >= 2**63 else int(text)
