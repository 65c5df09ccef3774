"""The keeper's process: it gives each client a thread, and ends when it is no longer needed."""

import contextlib
import fcntl
import gc
import importlib
import os
import resource
import select
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from ..common.errors import SdockerError
from ..devices import observe
from ..plan import references
from ..rootfs import lower
from ..rootfs.namespaces import Namespaces
from ..slurm import cgroups, steps
from ..wire import addresses, protocol, sdockerd
from ..wire import config as policy
from ..wire.operations import ListContainers
from ..wire.run import RunRequest
from ..wire.values import IdMaps
from . import api, callers, output, start, volumes
from .connection import Connection
from .context import Context
from .facts import Memory
from .handlers import HANDLERS
from .job import Job
from .services import Services

HOUSEKEEPING_SECONDS = 10
# Reads a task's command line for it. This is the one import that points up.
delegated = importlib.import_module("..cli.delegated", __package__)


def _refuse(peer: socket.socket, error: SdockerError) -> None:
    with contextlib.suppress(SdockerError):
        protocol.send(peer, protocol.Failure.of(error))


def _has_our_mounts(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return all(os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}") for kind in ("mnt", "user"))
    return False


def _has_others_sockets() -> bool:
    """Whether a keeper that sdockerd has not started is, or was, on this node."""
    with contextlib.suppress(OSError):
        return any(name[0].isdigit() for name in os.listdir(addresses.own_directory()))
    return False


class Keeper:
    def __init__(self, listener: socket.socket, job: Job, place: cgroups.Place, scope: str) -> None:
        self.job = job
        self._listener = listener
        self._address: str = listener.getsockname()
        self._place = place
        self._is_lasting = scope == addresses.JOB
        self._memory = Memory()
        self._lock = threading.Lock()
        self._clients = 0
        # Whether it ends with its last client.
        self._is_ending = scope not in (addresses.JOB, addresses.BATCH)
        self._is_sites = self._address.startswith(addresses.SITES_KEEPERS)
        self._winding_down = threading.Lock()
        self._awaits_first_step = self._is_sites

    def _converse(self, connection: Connection) -> None:
        frame = protocol.receive(connection.socket, protocol.MAX_REQUEST)
        if connection.uid != 0 or not frame.holds(ListContainers):
            if connection.uid != os.getuid():
                raise SdockerError("this keeper is another user's")
            connection.place  # noqa: B018, as it refuses a caller outside the job
            if self._awaits_first_step:
                self._awaits_first_step = False
                self._end_with_lone_step(connection)
        config = references.checked(policy.read())

        def context_of(client: Connection) -> Context:
            return Context(config, client, self.job, self._memory, not self._is_ending, self._is_sites)

        if frame.holds(protocol.Delegate):
            # If we just hang up, the task reads its command line itself.
            if config.tasks.delegate and _has_our_mounts(connection.pid):
                with delegated.Delegate(connection) as delegate:
                    start.run(context_of(delegate), delegate.request(self._is_lasting))
            return
        if frame.holds(RunRequest):
            start.run(context_of(connection), frame.request(RunRequest))
            return
        kind = next(filter(frame.holds, HANDLERS), None)
        if kind is None:
            raise SdockerError(f"the keeper knows no request {frame.kind[:40]!r}", "start a new job after an upgrade")
        connection.send(protocol.Done(HANDLERS[kind](context_of(connection), frame.request(kind))))

    def _attend(self, peer: socket.socket) -> None:
        connection = Connection(peer, self._place)
        with peer, connection.farewell:
            with connection.cleanup:
                try:
                    self._converse(connection)
                except protocol.Hangup:
                    pass
                except SdockerError as error:
                    _refuse(connection.socket, error)
                except Exception as error:
                    traceback.print_exc()
                    log = f"{self.job.storage.directory}/log"
                    _refuse(connection.socket, SdockerError(f"the keeper failed: {error!r}", f"{log} has more"))
            with self._lock:
                self._clients -= 1
                self._end_if_idle()

    def _end_if_idle(self) -> None:
        """With the lock held. A step's files wait for the task that saves them, which may start late."""
        awaits_saver = not self._is_lasting and any(each.is_kept for each in self.job.containers())
        if self._is_ending and not self._clients and not awaits_saver:
            self.end()

    def end(self) -> NoReturn:
        """A client that has just connected finds its socket closed, and starts another keeper."""
        try:
            with contextlib.suppress(OSError):
                os.unlink(self._address)
            api.stop()
            output.save_for_good(self.job.containers(), self.job.storage.namespaces)
            for container in self.job.containers():
                volumes.release(container)
            if self.job.made_networks:
                self.job.made_networks.close()
            self.job.storage.unmount_all()
            # Slurm is about to look for us, and sdockerd removes the directories that it has made.
            if self._is_sites:
                os.rename(f"{self.job.storage.directory}/log", f"{self.job.storage.directory}/ended")
            else:
                self.job.storage.empty()
                os.rmdir(self.job.storage.directory)
            self.job.storage.namespaces.worker.end()
        finally:
            os._exit(0)

    def _end_with_lone_step(self, connection: Connection) -> None:
        """A job that srun has made for itself ends with its step, too soon after it for us to leave in time.

        The first step under salloc looks the same. Unless the job's name tells, we leave only if nothing is lost.
        """
        entries = cgroups.read(f"/proc/{connection.pid}/environ").split("\0")
        env = dict(entry.partition("=")[::2] for entry in entries)
        if connection.place.step != "0" or env.get("ENVIRONMENT") == "BATCH":
            return

        def leave() -> None:
            # The last client's thread may still be tidying.
            deadline = time.monotonic() + 0.2
            while self._clients and time.monotonic() < deadline:
                time.sleep(0.001)
            with self._lock:
                has_networks = self.job.made_networks and self.job.made_networks.has_own()
                holds_nothing = observe.is_whole_job(env) or not (self.job.containers() or has_networks)
                if holds_nothing and not self._clients and self.job.services.is_empty() and not self._others_run():
                    self.end()

        _after_tasks(connection.place.step_cgroup, leave)

    def _others_run(self) -> bool:
        if not self._is_lasting or not self._place.step_cgroup:
            return False
        return bool(steps.own_processes_elsewhere(self._place.step_cgroup) - {self.job.services.relay})

    def wind_down(self) -> None:
        """For the job's end. Other steps get Slurm's signal themselves, and may still need us, as for a checkpoint."""
        if not self._winding_down.acquire(blocking=False):
            return
        self.job.stop_services()
        while self._others_run():
            time.sleep(0.02)
        api.stop()
        with self._lock:
            self._is_ending = True
            self._end_if_idle()

    def look_after(self) -> NoReturn:
        """We outlast every signal that a task may trap. Only at a job's end does SIGTERM come just after SIGCONT."""
        continued = -HOUSEKEEPING_SECONDS
        while True:
            info = signal.sigtimedwait({signal.SIGTERM, signal.SIGCONT}, HOUSEKEEPING_SECONDS)
            if info is None:
                with contextlib.suppress(SdockerError, OSError):
                    self.job.audit.send()
                    self.job.tidy(policy.read())
            elif info.si_signo == signal.SIGCONT:
                continued = int(time.monotonic())
            elif time.monotonic() < continued + 3 or signal.SIGCONT in signal.sigpending():
                threading.Thread(target=self.wind_down, daemon=True).start()

    def accept(self) -> NoReturn:
        while True:
            try:
                peer = self._listener.accept()[0]
            except OSError:
                time.sleep(0.1)
                continue
            with self._lock:
                self._clients += 1
            try:
                threading.Thread(target=self._attend, args=(peer,), daemon=True).start()
            except RuntimeError:
                with peer, self._lock:
                    _refuse(peer, SdockerError("the keeper can't start another thread", "raise `ulimit -u` and `-v`"))
                    self._clients -= 1


def serve(
    listener: socket.socket,
    directory: str,
    namespace: int,
    ids: IdMaps,
    scope: str,
    script: int | None = None,
    lock: int | None = None,
) -> NoReturn:
    """`namespace` is the job's user namespace, with its `ids`. `script` is the pidfd of a batch script to end with."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Once we have threads, the kernel stalls them all for milliseconds whenever our table of descriptors doubles.
    with contextlib.suppress(OSError):
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD, 4095))
    # What the process that we were forked from has made must never be collected: its descriptors are gone.
    gc.freeze()
    gc.enable()
    gc.set_threshold(700)
    os.umask(0o022)
    os.chdir("/")
    is_sites = listener.getsockname().startswith(addresses.SITES_KEEPERS)
    sdockerd.spare.want()
    if is_sites:
        sdockerd.spare.open()
    # Whoever can take this lock knows that we have died, and may remove the directory.
    fcntl.flock(os.open(directory, os.O_RDONLY) if lock is None else lock, fcntl.LOCK_EX)
    place = cgroups.locate(cgroups.of_process(os.getpid())) or cgroups.Place(int(os.environ["SLURM_JOB_ID"]), scope, "")
    is_extern = place.step == "extern"
    job = Job(place.job, directory, Namespaces(namespace, ids, callers.own_identity()), Services(place.job, is_extern))
    # A site's keeper has its predecessor's directory, and any other has been given those of all that have died.
    job.has_lost_keeper = any(name == "log" or name.startswith(f"{place.job}-") for name in os.listdir(directory))
    job.storage.empty()
    if is_sites and _has_others_sockets():
        from . import own

        own.remove_leftovers(job.storage.remove)
    os.dup2(os.open(f"{directory}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    # While we have one thread, and the first client is not yet waiting for it.
    job.storage.namespaces.worker.start()
    keeper = Keeper(listener, job, place, scope)
    threading.Thread(target=keeper.accept, daemon=True).start()
    # While the first task's image is looked up. Any other keeper could end meanwhile, and leave a process in its step.
    if is_sites:
        lower.prepare(job.storage.namespaces)
    if script is not None:
        _after([script], keeper.end)
    # Slurm sleeps for a second if it finds us at the extern step's end, so we look for earlier signs of that.
    if is_extern:
        for step in ("batch", "extern"):
            _after_tasks(f"{os.path.dirname(place.step_cgroup)}/step_{step}", keeper.wind_down)
    keeper.look_after()


def _after_tasks(step_cgroup: str, action: Callable[[], None]) -> None:
    pidfds = []
    for pid in steps.tasks(step_cgroup):
        with contextlib.suppress(ProcessLookupError):
            pidfds.append(os.pidfd_open(pid))
    _after(pidfds, action)


def _after(pidfds: Sequence[int], action: Callable[[], None]) -> None:
    """Has the action called when all these processes have ended, unless there are none."""

    def wait() -> None:
        for pidfd in pidfds:
            poller = select.poll()
            poller.register(pidfd, select.POLLIN)
            poller.poll()
        action()

    if pidfds:
        threading.Thread(target=wait, daemon=True).start()
