"""The keeper's part in the job's own Docker: its directory, its process, and its containers' memory limits.

What the engine is told comes from the client, in engine/.
"""

import contextlib
import functools
import glob
import os
import queue
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ..common import files, forks, programs, syscalls
from ..common.errors import NeedsAdmin, SdockerError
from ..common.frozen import replace
from ..devices import observe
from ..plan import ids
from ..rootfs import driver
from ..wire import addresses, protocol
from ..wire import operations as op
from ..wire.config import Config
from ..wire.run import RunRequest
from ..wire.values import Image
from . import callers, planning, processes
from .context import Context
from .job import Job
from .limits import BYTES_PER_SECOND

PROGRAMS = {"dockerd": "docker.io", "docker": "docker-cli", "rootlesskit": "rootlesskit", "slirp4netns": "slirp4netns"}
STOP_SECONDS = 60
# A socket's path can have 104 bytes, and those of the engine's add up to 14 to that of its directory.
MAX_RUNTIME_PATH = 90
OOM_EVENT = b"containerd.events.TaskOOM"


def is_allowed(config: Config) -> bool:
    rules = (config.images, config.registries)
    has_rules = any("*" not in each.allow or each.deny for each in rules) or config.images.from_files == "deny"
    return config.engine.use == "allow" or (config.engine.use == "auto" and not has_rules)


def _is_open(device: str) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(device).st_mode & 0o006 == 0o006
    return False


def lacking(config: Config) -> tuple[str, str] | None:
    """Returns what keeps every user of the node from having an engine, and the admin's fix."""
    if not is_allowed(config):
        return "this site's policy does not allow it", 'set engine.use = "allow"'
    if missing := [name for name in PROGRAMS if not programs.find(name)]:
        return f"{' and '.join(missing)} is not installed", f"install {' '.join(PROGRAMS[name] for name in missing)}"
    if not _is_open("/dev/net/tun"):
        return "users can't open /dev/net/tun", "modprobe tun; chmod 666 /dev/net/tun"
    return None


def _unavailable(cause: str, fix: str) -> SdockerError:
    return NeedsAdmin(f"a job can't have its own Docker on {os.uname().nodename}: {cause}", f"for an admin: {fix}")


def _has_ended(pidfd: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def _inside(shim: int) -> set[int]:
    """Returns a container's processes. They all descend from containerd's shim, as does runc, which is outside."""
    found = set()
    for pid in processes.descendants([shim]):
        with contextlib.suppress(OSError):
            if not os.path.samefile(f"/proc/{pid}/ns/mnt", f"/proc/{shim}/ns/mnt"):
                found.add(pid)
    return found


def _short_link(target: str) -> str:
    """Makes a link with a short path, and removes those of ended jobs."""
    top = files.private_directory(addresses.own_directory())
    for path in glob.glob(f"{top}/engine-*"):
        if not os.path.exists(path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
    link = f"{top}/engine-{os.urandom(6).hex()}"
    os.symlink(target, link)
    return link


def _field(number: int, value: bytes) -> bytes:
    """Encodes a short field as Protocol Buffers do."""
    return bytes([number << 3 | 2, len(value)]) + value


class Engine:
    def __init__(self, job: Job) -> None:
        self.data = f"{job.storage.directory}/engine"
        self.runtime = f"{self.data}/run"
        self.is_service = False
        self._lock = threading.Lock()
        # The pidfd of rootlesskit, or None if it has never been started.
        self._process: int | None = None

    def provide(self) -> None:
        with self._lock:
            if os.path.exists(self.data):
                return
            os.mkdir(self.data, 0o700)
            os.mkdir(self.runtime, 0o700)
            if len(os.fsencode(self.runtime)) > MAX_RUNTIME_PATH:
                self.runtime = _short_link(self.runtime)
            os.mkfifo(f"{self.data}/limits", 0o600)
            # Since we could write to it too, it never reaches its end.
            limits = os.open(f"{self.data}/limits", os.O_RDWR)
            threading.Thread(target=self._take_limits, args=(limits,), daemon=True).start()

    def _take_limits(self, limits: int) -> None:
        """engine/limits.py writes a line before each container with --memory starts."""
        with open(limits) as lines:
            for name, shim, limit in map(str.split, lines):
                threading.Thread(target=self._watch_memory, args=(name, int(shim), int(limit)), daemon=True).start()

    def _watch_memory(self, name: str, shim: int, limit: int) -> None:
        with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(shim), "rb", 0) as process:
            pause = 0.0
            while not _has_ended(process.fileno(), pause):
                began = time.thread_time()
                pids = _inside(shim)
                used = processes.memory(pids, is_exact=False)
                if used > limit and (used := processes.memory(pids, is_exact=True)) > limit:
                    self._kill_largest(name, pids)
                pause = min(max((limit - used) / BYTES_PER_SECOND, 0.003, 4 * (time.thread_time() - began)), 1)

    def _kill_largest(self, name: str, pids: set[int]) -> None:
        """Ends the main command or one `exec`, with all that it has started."""
        tops = pids - processes.descendants(pids)
        trees = [{top} | processes.descendants([top]) for top in tops]
        largest = max(trees, key=lambda tree: processes.memory(tree, is_exact=False), default=pids)
        # Docker must hear of it before the container ends, and they must not grow meanwhile.
        processes.send(largest, signal.SIGSTOP)
        self._report_oom(name)
        processes.send(largest | processes.descendants(largest), signal.SIGKILL)
        while processes.memory(largest, is_exact=False):
            time.sleep(0.01)

    def _report_oom(self, name: str) -> None:
        """Sends the event that containerd would send if the container had a cgroup, so that OOMKilled is true."""
        event = _field(1, OOM_EVENT) + _field(2, _field(1, name.encode()))
        with contextlib.suppress(OSError, SdockerError, subprocess.TimeoutExpired):
            # The socket's whole path may be too long.
            argv = [programs.require("containerd"), "--address=/proc/self/cwd/containerd.sock", "publish"]
            argv += ["--namespace=moby", "--topic=/tasks/oom"]
            subprocess.run(argv, cwd=f"{self.runtime}/docker/containerd", input=event, timeout=10, check=False)

    def _execute(self, request: op.StartEngine, users: int) -> NoReturn:
        """Turns this process, a child of the keeper's, into the engine."""
        log = os.open(f"{self.data}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.setsid()
        # The keeper may have been bound to the CPUs of the task that started it.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        syscalls.enter_namespace(users, syscalls.USER_NAMESPACE)
        syscalls.set_process_option(syscalls.DEATH_SIGNAL, signal.SIGTERM)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execve(request.argv[0], [*request.argv], request.env)

    def _attend(self, request: op.StartEngine, users: int, started: "queue.Queue[int]") -> None:
        """This thread lasts as long as the engine, which gets its signal of death when the thread ends."""
        pid = os.fork()
        if pid == 0:
            try:
                forks.close_all_but([users])
                self._execute(request, users)
            except OSError as error:
                os.write(2, os.fsencode(f"{error}\n"))
            finally:
                os._exit(1)
        started.put(os.pidfd_open(pid))
        os.waitpid(pid, 0)

    def start(self, request: op.StartEngine, users: int) -> int:
        """Starts it unless it runs. Returns a new pidfd of it."""
        with self._lock:
            if self._process is None or _has_ended(self._process, 0):
                started: queue.Queue[int] = queue.Queue()
                threading.Thread(target=self._attend, args=(request, users, started), daemon=True).start()
                ended, self._process = self._process, started.get(timeout=STOP_SECONDS)
                if ended is not None:
                    os.close(ended)
            return os.dup(self._process)

    def stop(self, seconds: float) -> None:
        """dockerd gives each container its stop signal and its time. Images and volumes stay."""
        with self._lock:
            if self._process is None or _has_ended(self._process, 0):
                return
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._process, signal.SIGTERM)
                if not _has_ended(self._process, max(seconds, 0)):
                    signal.pidfd_send_signal(self._process, signal.SIGKILL)
                    _has_ended(self._process, 1)


_engines_lock = threading.Lock()
_engine_of = functools.cache(Engine)


def _engine(context: Context) -> Engine:
    with _engines_lock:
        return _engine_of(context.job)


def locate_engine(context: Context, _: op.LocateEngine) -> op.EnginePlaces:
    spaces = context.job.storage.namespaces
    if cause := lacking(context.config):
        raise _unavailable(*cause)
    if spaces.range is None:
        way = "or set ranges.pool_start in the policy" if context.is_sites else "and install uidmap"
        name = spaces.user.name
        raise _unavailable(f"{name} has no range of ids", f"add {name} to /etc/subuid and /etc/subgid, {way}")
    engine = _engine(context)
    engine.provide()
    maps = ids.with_own_numbers(spaces.maps(0, 0), spaces.user)
    maps = ids.with_groups(maps, [gid for gid in spaces.user.groups if gid in spaces.groups])
    return op.EnginePlaces(engine.runtime, engine.data, context.config.engine.subnet, maps)


def start_engine(context: Context, request: op.StartEngine) -> None:
    storage = context.job.storage
    users = storage.namespaces.inner(locate_engine(context, op.LocateEngine()).ids)
    process = _engine(context).start(request, users)
    context.cleanup.callback(os.close, process)
    context.connection.send(protocol.Handle(), [process])


def stop_engine(context: Context, _: op.StopEngine) -> None:
    _engine(context).stop(STOP_SECONDS)


def stop_engine_with_job(context: Context, _: op.StopEngineWithJob) -> None:
    engine = _engine(context)
    if not engine.is_service:
        warning = context.job.services.add(engine.stop)
        engine.is_service = True
        if warning:
            context.connection.warn(warning)


def plan_engine_gpus(context: Context, _: op.PlanEngineGpus) -> op.EngineGpus:
    """The keeper's step has all of the job's GPUs on this node, and the client's may have fewer."""
    facts = context.facts
    facts.task = task = observe.task({})
    planner = planning.Planner(context.config, callers.own_caller(), facts)
    selection = planner.task_gpus(task)
    if not selection.gpus or selection.gpus[0].vendor != "nvidia":
        return op.EngineGpus()
    planned, _warnings = planner.driver(RunRequest("", task, driver_capabilities=("all",)), Image("", ""), selection)
    own = {path for gpu in selection.gpus for path in (*gpu.files, *gpu.drm)}
    return op.EngineGpus(
        selection.gpus,
        tuple(path for path in planned.devices if path not in own),
        driver.setup(replace(planned, graphics=False), selection.gpus),
        facts.inventory().cuda_version,
    )


HANDLERS: dict[type, Callable[[Context, Any], object]] = {
    op.LocateEngine: locate_engine,
    op.StartEngine: start_engine,
    op.StopEngine: stop_engine,
    op.StopEngineWithJob: stop_engine_with_job,
    op.PlanEngineGpus: plan_engine_gpus,
}
