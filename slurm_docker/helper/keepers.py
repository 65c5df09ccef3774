"""Starts a job's keeper in the job's extern step. The fork that serves the request turns into the keeper."""

import contextlib
import importlib
import os
import shutil
import socket

from ..common import kernel, syscalls
from ..keeper import server
from ..plan import references
from ..slurm import cgroups, extern, slurmd
from ..wire import protocol, site
from ..wire.config import Config
from . import callers, directories, namespaces, sweeping, users
from .callers import Account, Caller

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PASSED_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTER_NAME")
LOADED_LATE = (
    "yaml",
    ".cli.apptainer.actions",
    ".images.squashfs",
    ".images.volumes",
    ".keeper.data_images",
    ".keeper.kept",
    ".keeper.networks",
    ".plan.apptainer",
    ".plan.scripts",
    ".rootfs.volumes",
)


def preload() -> None:
    """Loads, once for all keepers, what each would load at its first use. An upgrade then changes none that runs."""
    for name in LOADED_LATE:
        importlib.import_module(name, "slurm_docker")
    # This compiles the patterns of image names.
    references.is_id(references.private_tag(0, references.parse("a")))


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(path)
        except BlockingIOError:
            return True
        except (FileNotFoundError, ConnectionRefusedError):
            return False
    return True


def _bind(path: str, caller: Caller) -> socket.socket:
    """The directory is root's, so nobody else can put anything at this path."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o600)
    os.chown(path, caller.uid, caller.gid)
    return listener


def _search_path() -> str:
    """Where Slurm is under a prefix of its own, only root can learn that from the running slurmd."""
    path = os.environ.get("PATH", SYSTEM_PATH)
    return path if shutil.which("scontrol", path=path) else ":".join([path, *slurmd.programs()])


def _environment(caller: Caller, account: Account, job: int) -> dict[str, str]:
    theirs = dict(entry.partition("=")[::2] for entry in caller.read("environ").split("\0"))
    environment = {name: theirs[name] for name in PASSED_VARIABLES if name in theirs}
    return environment | {
        "PATH": _search_path(),
        "HOME": account.home or "/",
        "USER": account.name,
        "SLURM_JOB_ID": str(job),
    }


def _take_standing(caller: Caller) -> None:
    """Gives this process the caller's limits, priority and OOM score in place of sdockerd's."""
    limits = caller.limits()
    score = caller.read("oom_score_adj")
    priority = os.getpriority(os.PRIO_PROCESS, caller.pid)
    # Again, since it could have executed a setuid program before those were read.
    caller.verify()
    with contextlib.suppress(PermissionError):
        kernel.write("/proc/self/oom_score_adj", score.encode())
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, priority)
    users.take_limits(limits)
    users.leave_keyring()


def _become_user(caller: Caller, pids: int | None, mounts: int | None) -> None:
    """Enters the namespaces that root has made for the job, and gives up root.

    Even a mount namespace that root owns may hold a user's files, if a setuid program has made it. So it is entered
    last, and from there on root opens no file, and imports nothing.
    """
    if mounts is not None:
        users.enter(mounts)
    if pids is not None:
        users.enter(pids)
    users.become(caller.uid, caller.gid, caller.groups)


def _detach(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nothing, fd)
    os.close(nothing)


def start(client: socket.socket, caller: Caller, config: Config) -> None:
    """Answers the client. It returns only if it has started no keeper."""
    place = caller.place()
    path = site.keeper_socket(place.job, caller.uid, caller.gid)
    lock = directories.lock(path)
    if _answers(path):
        os.close(lock)
        protocol.send(client, protocol.Done(True))
        return
    in_extern_step = cgroups.of_extern_step(caller.cgroups, place)
    if in_extern_step is None or not extern.outlasts_other_steps():
        os.close(lock)
        protocol.send(client, protocol.Done(False))
        return
    pids = caller.roots_namespace("pid")
    mounts = caller.roots_namespace("mnt")

    directory = directories.of_keeper(config, path)
    sweeping.note(path, directory, cgroups.job_directories(caller.cgroups))
    directories.provide(directory, caller.uid)
    listener = _bind(path, caller)

    for cgroup in in_extern_step:
        # From Slurm 25.05 on, the extern step may have no task, and so no cgroup for one.
        with contextlib.suppress(FileExistsError):
            os.mkdir(cgroup.directory)
    extern.keep_from_signals(place)
    callers.join_cgroups(in_extern_step)
    account = caller.account()
    environment = _environment(caller, account, place.job)
    syscalls.rename_process(f"sdocker-keeper {place.job}")
    _take_standing(caller)
    namespace, maps = namespaces.make(caller, account, config)
    _detach(environment)
    _become_user(caller, pids, mounts)

    # Only now, because clients see the ids of whoever listens.
    listener.listen(socket.SOMAXCONN)
    # Only a child is born into the pid namespace.
    if pids is not None and os.fork() != 0:
        return
    with contextlib.suppress(protocol.Hangup):
        protocol.send(client, protocol.Done(True))
    client.close()
    # Not by a listing of /proc, which in the job's mount namespace could be a user's files.
    syscalls.close_all_but([listener.fileno(), namespace])
    users.open_to_owner()
    with users.until_exit():
        server.serve(listener, directory, namespace, maps, "job")
