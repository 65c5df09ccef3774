"""Handles on other processes: what the kernel says of them, and moving one into a task's cgroups."""

import contextlib
import errno
import fcntl
import functools
import os
import resource
import select
import signal
from collections.abc import Iterator, Sequence

from ..common import kernel
from ..common.errors import SdockerError
from ..slurm.cgroups import Cgroup, of_membership
from ..wire.values import Identity
from . import syscalls

NS_GET_USERNS, NS_GET_OWNER_UID = 0xB701, 0xB704


@functools.cache
def _own_namespace(kind: str) -> os.stat_result:
    return os.stat(f"/proc/self/ns/{kind}")


class Process:
    """A pid can be reused, so every reading is followed by a look at the pidfd, which can't."""

    def __init__(self, pid: int, pidfd: int | None = None) -> None:
        self.pid = pid
        self.pidfd = os.pidfd_open(pid) if pidfd is None else pidfd

    def close(self) -> None:
        os.close(self.pidfd)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has ended."""
        poller = select.poll()
        poller.register(self.pidfd, select.POLLIN)
        return bool(poller.poll(None if seconds is None else seconds * 1000))

    def confirm(self) -> None:
        if self.wait(0):
            raise ProcessLookupError(errno.ESRCH, f"process {self.pid} has ended")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.pidfd, signal.SIGKILL)

    def queue_signal(self, number: int) -> None:
        """By this the shim tells sdocker's signals from Docker's."""
        with contextlib.suppress(ProcessLookupError):
            syscalls.queue_signal(self.pidfd, number)

    @contextlib.contextmanager
    def path(self, name: str) -> Iterator[str]:
        """In /proc. A process that is ending loses its files there, some of them before its pidfd says so."""
        try:
            yield f"/proc/{self.pid}/{name}"
        except FileNotFoundError:
            if os.path.exists(f"/proc/self/{name}"):
                raise ProcessLookupError(errno.ESRCH, f"process {self.pid} has ended") from None
            raise

    def read(self, name: str) -> str:
        with self.path(name) as path:
            text = os.fsdecode(kernel.read(path))
        self.confirm()
        return text

    def status(self) -> dict[str, list[str]]:
        lines = (line.partition(":") for line in self.read("status").split("\n"))
        return {key: value.split() for key, _, value in lines}

    def birth(self) -> str:
        """Tells it from any other process that had or will have its pid, across reboots too."""
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}:{self.read('stat').rpartition(')')[2].split()[19]}"

    def hard_limits(self) -> tuple[int, ...]:
        values = [line[47:].split()[0] for line in self.read("limits").splitlines()[1:17]]
        return tuple(-1 if value == "unlimited" or int(value) >= 2**63 else int(value) for value in values)

    def shares_namespace(self, kind: str) -> bool:
        with self.path(f"ns/{kind}") as path:
            same = os.path.samestat(os.stat(path), _own_namespace(kind))
        self.confirm()
        return same

    def _is_nodes(self, users: int) -> bool:
        """Whether a user namespace is ours, or like Slurm's namespace/linux: root's, with every id as on the node."""
        if os.path.samestat(os.fstat(users), _own_namespace("user")):
            return True
        with self.path("ns/user") as path:
            is_own = os.path.samestat(os.fstat(users), os.stat(path))
        is_whole = all(self.read(name).split() == ["0", "0", str(2**32 - 1)] for name in ("uid_map", "gid_map"))
        return is_own and is_whole and fcntl.ioctl(users, NS_GET_OWNER_UID, b"\xff" * 4) == bytes(4)

    @contextlib.contextmanager
    def user_namespace(self) -> Iterator[int]:
        with self.path("ns/user") as path:
            fd = os.open(path, os.O_RDONLY)
        with open(fd, "rb", 0) as file:
            self.confirm()
            yield file.fileno()

    def has_nodes_ids(self) -> bool:
        if self.shares_namespace("user"):
            return True
        with self.user_namespace() as users:
            return self._is_nodes(users)

    @contextlib.contextmanager
    def slurms_user_namespace(self) -> Iterator[int | None]:
        """None if it is in ours."""
        with self.user_namespace() as users:
            yield users if self._is_nodes(users) and not self.shares_namespace("user") else None

    def mount_namespace(self) -> int:
        """Root never joins a namespace that a user owns, where the user could arrange any mounts."""
        with self.path("ns/mnt") as path:
            fd = os.open(path, os.O_RDONLY)
        try:
            self.confirm()
            with open(fcntl.ioctl(fd, NS_GET_USERNS), "rb") as owner:
                if not self._is_nodes(owner.fileno()):
                    raise SdockerError(
                        "this process is in a mount namespace of its own making", "run sdocker outside it"
                    )
        except BaseException:
            os.close(fd)
            raise
        return fd


def verify_shim(shim: Process, user: Identity) -> None:
    """Nothing of a user's comes into a sandbox before the kernel has confirmed that its shim gave up root."""
    status = shim.status()
    checks = {
        "user": set(status["Uid"]) == {str(user.uid)},
        "groups": set(status["Gid"]) == {str(user.gid)} and {*map(int, status["Groups"])} == {*user.groups},
        "capabilities": not any(int(status[key][0], 16) for key in ("CapPrm", "CapEff", "CapAmb")),
        "privileges": status["NoNewPrivs"] == ["1"],
    }
    shim.confirm()
    if wrong := [name for name, holds in checks.items() if not holds]:
        raise SdockerError(
            f"the container started with other {' and '.join(wrong)} than planned, so it was stopped",
            "tell the admins; docker.runtime in the policy must be a plain runtime",
        )


def raise_limits(shim: Process, hard_limits: Sequence[int]) -> None:
    """Docker's may be below the task's. Each monitor lowers all of them to its own task's."""
    for number, wanted in enumerate(hard_limits):
        soft, hard = resource.prlimit(shim.pid, number)
        if hard != resource.RLIM_INFINITY and not 0 <= wanted <= hard:
            shim.confirm()
            with contextlib.suppress(PermissionError):
                resource.prlimit(shim.pid, number, (soft, wanted))


def join_cgroups(files: Sequence[str], membership: str) -> None:
    """Moves this process, which has one thread. `membership` is what its /proc/self/cgroup must then say."""
    for path in files:
        kernel.write(path, b"0")
    # A user may have renamed a cgroup of their own.
    if os.fsdecode(kernel.read("/proc/self/cgroup")) != membership:
        raise SdockerError("the task's cgroups changed while its container started", "try again")


def files_to_join(cgroups: Sequence[Cgroup]) -> tuple[str, ...]:
    """For a child of ours. A thread that moves itself by v1's `tasks` is spared a wait for an RCU grace period."""
    own = of_membership(os.fsdecode(kernel.read("/proc/self/cgroup")))
    return tuple(
        f"{each.directory}/{'tasks' if each.controllers else 'cgroup.procs'}" for each in cgroups if each not in own
    )


def move_to_task(monitor: Process, caller: Process, cgroups: Sequence[Cgroup]) -> None:
    """The monitor is held: no user code runs in it before the caller gets its socket.

    `cgroups` are the caller's, or their like in the job's extern step.
    """
    # What a process may not lower for itself has to be given to it.
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, monitor.pid, os.getpriority(os.PRIO_PROCESS, caller.pid))
    score = caller.read("oom_score_adj").encode()
    before = of_membership(monitor.read("cgroup"))
    with contextlib.suppress(PermissionError), monitor.path("oom_score_adj") as path:
        kernel.write(path, score)
    try:
        for cgroup in (cgroup for cgroup in cgroups if cgroup not in before):
            monitor.confirm()
            kernel.write(f"{cgroup.directory}/cgroup.procs", str(monitor.pid).encode())
    finally:
        # Slurm may have swept the step, or removed its cgroups, just before the move.
        caller.confirm()
    # A user may have renamed a cgroup of their own.
    if of_membership(monitor.read("cgroup")) != [*cgroups]:
        raise SdockerError("the task's cgroups changed while its container started", "try again")
