"""Starts a keeper where no sdockerd does: in this step, or in a step of its own."""

import contextlib
import errno
import fcntl
import os
import signal
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator

from ..common import forks, mountinfo, syscalls
from ..common.errors import SdockerError
from ..common.files import private_directory
from ..common.itself import SELF
from ..common.units import is_within
from ..rootfs import namespaces
from ..slurm import cgroups, steps
from ..wire import addresses, sdockerd
from ..wire.values import IdMaps
from . import callers, processes

# An overlay can't have its changes on these.
UNFIT = ("overlay", "nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "fuse", "panfs", "wekafs")


def make_namespace() -> tuple[int, IdMaps]:
    """sdockerd can map the user's other groups too."""
    with contextlib.suppress(sdockerd.Down):
        if sdockerd.is_installed():
            return sdockerd.make_namespace()
    return namespaces.make_own(callers.own_identity())


def file_system(path: str) -> str:
    covering = [entry for entry in mountinfo.read() if is_within(os.path.realpath(path), entry.point)]
    return max(reversed(covering), key=lambda entry: len(entry.point)).kind.partition(".")[0]


def work_directory() -> str:
    """Chooses where containers' changes go: on a local disk, or else in memory."""
    if named := os.environ.get("SDOCKER_WORK_DIR"):
        places = [os.path.abspath(named)]
    else:
        places = [*filter(None, map(os.environ.get, ("SLURM_TMPDIR", "TMPDIR"))), "/tmp", "/var/tmp", "/dev/shm"]
    kinds = {path: file_system(path) for path in places if os.access(path, os.W_OK | os.X_OK)}
    fit = sorted((path for path in kinds if kinds[path] not in UNFIT), key=lambda path: kinds[path] == "tmpfs")
    if not fit:
        raise SdockerError(
            f"none of {', '.join(places)} is a local directory that you can write to",
            "set SDOCKER_WORK_DIR to one on a disk of the node's",
        )
    return private_directory(f"{os.path.realpath(fit[0])}/sdocker-{os.getuid()}")


def _has_died(directory: str) -> bool:
    with contextlib.suppress(OSError):
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        finally:
            os.close(fd)
    return False


def _dead_keepers(top: str) -> list[str]:
    """Returns their directories, whose names start with a job's number. Direct mode has its own beside them."""
    return [f"{top}/{name}" for name in os.listdir(top) if name[0].isdigit() and _has_died(f"{top}/{name}")]


def _remove_dead_sockets() -> None:
    for path in (f"{addresses.own_directory()}/{name}" for name in os.listdir(addresses.own_directory())):
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISSOCK(os.lstat(path).st_mode) and not answers(path):
                os.unlink(path)


def _adopt_leftovers(top: str, directory: str) -> None:
    """Moves what killed keepers have left into a new one's directory, which it empties."""
    for path in _dead_keepers(top):
        with contextlib.suppress(OSError):
            os.rename(path, f"{directory}/{os.path.basename(path)}")
    _remove_dead_sockets()


def remove_leftovers(remove: Callable[[str], None]) -> None:
    """For a site's keeper. Tasks start their own while sdockerd is down, and no later one may come to clear up."""
    with contextlib.suppress(SdockerError, OSError), _alone():
        for path in _dead_keepers(work_directory()):
            remove(path)
        _remove_dead_sockets()


def answers(address: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        # A socket of the wrong type tells a listener from a leftover, and doesn't count as a client.
        return probe.connect_ex(address) == errno.EPROTOTYPE


@contextlib.contextmanager
def _alone(name: str = "") -> Iterator[None]:
    """Of the ranks that find no keeper, only one starts it."""
    path = f"{private_directory(addresses.own_directory())}/{name}"
    fd = os.open(path, os.O_RDONLY | os.O_CREAT if name else os.O_RDONLY, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def _first_of_step() -> int:
    """Returns the pid of the batch script, or of whatever else slurmstepd has started and we descend from."""
    pid = os.getpid()
    while (parent := int(processes.fields(f"/proc/{pid}")[1])) > 1:
        if not cgroups.read(f"/proc/{parent}/status").count(f"\nUid:\t{os.getuid()}\t"):
            break
        if cgroups.read(f"/proc/{parent}/comm") == "slurmstepd":
            break
        pid = parent
    return pid


def _prepare(job: int, address: str) -> tuple[socket.socket, str, int]:
    """With the lock held. Returns the listener, the keeper's directory, and a lock on that."""
    top = work_directory()
    directory = tempfile.mkdtemp(prefix=f"{job}-", dir=top)
    lock = os.open(directory, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    _adopt_leftovers(top, directory)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener, directory, lock


def start_here(job: int, scope: str, is_whole_step: bool = False) -> None:
    """Returns once it takes connections. With `is_whole_step` we become the keeper, and say so on stdout."""
    address = addresses.of_own_keeper(job, scope)
    with _alone():
        if answers(address):
            return
        # sdockerd serves only jobs.
        is_outside = job == addresses.NO_JOB
        namespace, ids = namespaces.make_own(callers.own_identity()) if is_outside else make_namespace()
        listener, directory, lock = _prepare(job, address)
    # Only now, as loading it takes most of a start. The task needs some of the same modules.
    from . import server

    script = os.pidfd_open(_first_of_step()) if scope == addresses.BATCH else None
    if is_whole_step:
        os.write(1, b"\n")
    elif child := os.fork():
        for fd in (listener.detach(), namespace, lock, *filter(None, [script])):
            os.close(fd)
        os.waitpid(child, 0)
        return
    try:
        # It must not be the task's child, which a shell's `wait` would wait for.
        if not is_whole_step and os.fork():
            return
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(PermissionError):
            os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for fd in range(3):
            os.dup2(null, fd)
        forks.close_all_but([listener.fileno(), namespace, lock, script])
        syscalls.rename_process(f"sdocker-keeper {job}")
        # Slurm gives a step of its own none of its variables.
        os.environ["SLURM_JOB_ID"] = str(job)
        server.serve(listener, directory, namespace, ids, scope, script, lock)
    finally:
        os._exit(0)


def start_in_own_step(job: int) -> None:
    """For what must outlive the caller's step. Returns once the keeper takes connections."""
    with _alone("step"):
        if answers(addresses.of_own_keeper(job, addresses.JOB)):
            return
        os.close(make_namespace()[0])
        with steps.start_beside(job, "sdocker-keeper", [*SELF, "keeper", str(job)]) as srun:
            assert srun.stdout and srun.stderr
            if not srun.stdout.read(1) and not answers(addresses.of_own_keeper(job, addresses.JOB)):
                cause = srun.stderr.read().decode(errors="replace").strip().partition("\n")[0]
                raise SdockerError(f"can't start a step for the job's keeper: {cause}", "can you run srun in this job?")
            # srun's child would cancel the step when srun dies. With both gone, the step lasts as long as the job.
            processes.send([*processes.descendants([srun.pid]), srun.pid], signal.SIGKILL)
