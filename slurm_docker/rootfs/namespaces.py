"""The user namespace that a job's containers share, and those inside it in which the user appears as someone else."""

import contextlib
import functools
import os
import subprocess
import threading
from collections.abc import Callable, Iterator

from .. import launcher
from ..common import forks, kernel, syscalls
from ..common.errors import NoNamespaces
from ..common.forks import Answer
from ..plan import ids
from ..wire.values import Identity, IdMaps
from .worker import Worker


def refused(cause: str) -> NoNamespaces:
    return NoNamespaces(
        f"can't make a user namespace on {os.uname().nodename}: {cause}",
        "`sdocker doctor` has the line to ask an admin for",
    )


@contextlib.contextmanager
def _unshared(parent: int | None) -> Iterator[int]:
    """Yields the pid of a process that is in a new user namespace, which has no maps yet."""
    parents = [] if parent is None else [parent]
    argv = [launcher.PROGRAM, "namespace", *map(str, parents)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=parents) as process:
        assert process.stdout
        if not process.stdout.read(1):
            raise refused(os.strerror(process.wait()))
        yield process.pid


def _write_maps(pid: int, maps: IdMaps) -> None:
    if not maps.has_range:
        kernel.write(f"/proc/{pid}/setgroups", b"deny")
    for name, lines in (("uid_map", maps.users), ("gid_map", maps.groups)):
        text = "".join(f"{inside} {outside} {count}\n" for inside, outside, count in lines)
        kernel.write(f"/proc/{pid}/{name}", text.encode())


def _map_with_programs(pid: int, maps: IdMaps) -> bool:
    """Only these setuid programs can give a user their range. Returns whether they did."""
    for program, lines in (("newuidmap", maps.users), ("newgidmap", maps.groups)):
        argv = [program, str(pid), *(str(number) for line in lines for number in line)]
        try:
            subprocess.run(argv, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return False
    return True


def _own_range(path: str, user: Identity) -> range:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return next((found for owner, found in ids.parse(file.read()) if owner in (user.name, str(user.uid))), range(0))
    return range(0)


def make_own(user: Identity) -> tuple[int, IdMaps]:
    """Makes a job's namespace with no sdockerd. Every id in it has the number that it has on the node."""
    alone = IdMaps(((user.uid, user.uid, 1),), ((user.gid, user.gid, 1),))
    uids = _own_range("/etc/subuid", user)
    gids = _own_range("/etc/subgid", user)
    if uids and gids:
        maps = IdMaps(
            (*alone.users, (uids.start, uids.start, len(uids))), (*alone.groups, (gids.start, gids.start, len(gids)))
        )
        with _unshared(None) as pid:
            if _map_with_programs(pid, maps):
                return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY), maps
    with _unshared(None) as pid:
        try:
            _write_maps(pid, alone)
        except PermissionError:
            raise refused("a security module takes away its capabilities") from None
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY), alone


def copy_of_mounts() -> int:
    """Enters and returns a copy of our mounts that follows the original. We must be in the job's user namespace."""
    syscalls.unshare(syscalls.MOUNT_NAMESPACE)
    syscalls.set_flags(os.open("/", os.O_PATH), propagation=syscalls.SLAVE)
    return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)


def _make_stage() -> Answer:
    return Answer(fds=[copy_of_mounts()])


def _read_only_shim() -> Answer:
    copy_of_mounts()
    tree = syscalls.clone_tree(os.open(launcher.PROGRAM, os.O_PATH))
    syscalls.set_flags(tree, add=syscalls.READ_ONLY)
    # Once `tree` has closed, the mount is in no namespace, and nobody can change its flags.
    return Answer(fds=[os.open(f"/proc/thread-self/fd/{tree}", os.O_PATH)])


def _map_inner(pid: int, maps: IdMaps) -> Answer:
    with forks.doing("map the ids of a user namespace", "your range in /etc/subuid may include your own id"):
        _write_maps(pid, maps)
    return Answer()


def _staged(stage: int, work: Callable[[], Answer]) -> Answer:
    syscalls.enter_namespace(stage)
    return work()


class Namespaces:
    def __init__(self, users: int, maps: IdMaps, user: Identity) -> None:
        self.users = users
        self.user = user
        self.own_maps = maps
        self.groups = {first for first, _, count in maps.groups if count == 1}
        self.range = None
        if maps.has_range:
            uids, gids = (max(lines, key=lambda line: line[2]) for lines in (maps.users, maps.groups))
            self.range = ids.IdRange(range(uids[1], uids[1] + uids[2]), range(gids[1], gids[1] + gids[2]))
        self._lock = threading.Lock()
        self._inner: dict[IdMaps, int] = {}
        self._stage: int | None = None
        self.worker = Worker(users)

    @property
    def stage(self) -> int:
        """Images and overlays are mounted here, where nothing else sees them. They go when their mount point does."""
        if self._stage is None:
            with self._lock:
                self._stage = self._stage or self.worker.call(_make_stage).fds[0]
        return self._stage

    @functools.cached_property
    def read_only_shim(self) -> int:
        return self.worker.call(_read_only_shim).fds[0]

    def maps(self, uid: int, gid: int) -> IdMaps:
        """For a namespace in which the user appears with these ids, and has their range for the others."""
        return ids.maps(uid, gid, self.user, self.range)

    def new_inner(self, maps: IdMaps) -> int:
        with _unshared(self.users) as pid:
            self.worker.call(functools.partial(_map_inner, pid, maps))
            return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)

    def inner(self, maps: IdMaps) -> int:
        """Returns the namespace with these maps. Containers share it, so that ranks can read each other's memory."""
        with self._lock:
            if maps not in self._inner:
                self._inner[maps] = self.new_inner(maps)
            return self._inner[maps]

    def enter_stage(self) -> None:
        """Moves this process, a child of the keeper's, into the job's user namespace and onto the stage."""
        syscalls.enter_namespace(self.users, syscalls.USER_NAMESPACE)
        syscalls.enter_namespace(self.stage)

    def on_stage(self, work: Callable[[], Answer], *fds: int, waiting: Callable[[], None] = lambda: None) -> Answer:
        """Does the work in a child, which may mount, and may open every file of the user's and of their range."""

        def entered() -> Answer:
            self.enter_stage()
            return work()

        return forks.call(entered, self.users, self.stage, *fds, waiting=waiting)

    def in_worker(self, work: Callable[[], Answer], *fds: int, waiting: Callable[[], None] = lambda: None) -> Answer:
        """As `on_stage`, without a fork, for short work that can be pickled."""
        return self.worker.call(functools.partial(_staged, self.stage, work), self.stage, *fds, waiting=waiting)

    def run_as_root(self, argv: list[str], directory: str) -> None:
        """Runs a program of the node's as root of the user's range. Its failure is passed over."""
        users = self.inner(self.maps(0, 0))

        def execute() -> Answer:
            syscalls.enter_namespace(users, syscalls.USER_NAMESPACE)
            subprocess.run(argv, cwd=directory, capture_output=True, check=False)
            return Answer()

        forks.call(execute, users, seconds=None)
