"""A container, its namespaces, and the tasks that run in it. job.py decides when its state changes."""

import contextlib
import datetime
import functools
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Literal

from ..common import syscalls
from ..common.errors import SdockerError
from ..launcher import PROGRAM
from ..plan import privileges
from ..plan.model import OUTSIDE_COMMANDS, Edits, Plan
from ..plan.networks import endpoints
from ..rootfs import builder, driver
from ..rootfs.namespaces import Namespaces
from ..slurm.cgroups import Place
from ..wire import protocol, schema
from ..wire import shim_protocol as shim
from ..wire.driver import Attachment, DriverSetup
from ..wire.operations import ContainerInfo, Health
from ..wire.run import Description, Process, RunRequest, Settings, Sources
from ..wire.values import Link, Mount
from . import processes
from .connection import CREDENTIALS
from .logs import Log
from .storage import Files, Storage

# The container's status and signals are its main tasks'. It lives for them and for members, but not for guests.
Role = Literal["main", "member", "guest"]
KILLED = 128 + signal.SIGKILL


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat()


class Task:
    """One command. Its monitor and its client hold the other end of its line."""

    def __init__(self, request: RunRequest, place: Place, role: Role) -> None:
        self.request = request
        self.place = place
        self.role = role
        self.cpus: tuple[int, ...] = ()
        self.line: socket.socket | None = None
        self.monitor = 0
        # As a shell has it. None while the command runs.
        self.status: int | None = None
        # What its user is to be told when it has ended.
        self.notices: list[str] = []

    @property
    def launch(self) -> tuple[str, str] | None:
        return (self.place.step, self.request.task.launch) if self.request.task.launch else None

    def signal(self, number: int) -> None:
        if self.line and self.status is None:
            with contextlib.suppress(OSError):
                shim.say(self.line, shim.SIGNAL, number)

    def listen(self, on_sigterm: Callable[[], None]) -> None:
        """Returns when the monitor has ended, and the client has too or is waiting for its release."""
        assert self.line
        while True:
            try:
                word, stamps, _, _ = self.line.recvmsg(shim.WORD.size, socket.CMSG_SPACE(CREDENTIALS.size))
            except ConnectionResetError:
                # The other end has left a message unread. That is reported once, ahead of its own last words.
                continue
            if not word:
                return
            kind, value = shim.WORD.unpack(word)
            if kind == shim.HELD:
                self.monitor = CREDENTIALS.unpack(stamps[0][2])[0]
            elif kind == shim.SIGNAL:
                on_sigterm()
            elif kind == shim.EXITED:
                self.status = 128 + os.WTERMSIG(value) if os.WIFSIGNALED(value) else os.WEXITSTATUS(value)


def _driver_setup(plan: Plan) -> DriverSetup:
    commands = (Mount("bind", f"{OUTSIDE_COMMANDS}/{name}", PROGRAM, read_only=True) for name in plan.outside_commands)
    others = [*(device.edits for device in plan.devices), Edits(mounts=tuple(commands))]
    return driver.setup(plan.driver, plan.gpus, others, {mount.target for mount in plan.mounts})


class Record:
    """What stays of a container when it starts again."""

    def __init__(self, container_id: str, name: str, settings: Settings, first: "Container") -> None:
        self.id = container_id
        self.name = name
        self.settings = settings
        # The container of its latest start.
        self.latest = first
        self.created = now()
        self.log: Log | None = None
        # How often its command has ended, and the last status.
        self.exits = 0
        self.status = 0
        # The paths of its pins in the user's store.
        self.pins: set[str] = set()
        # When it was last sent a signal, or told to stop. No restart policy holds for a run that began before.
        self.signalled = ""
        self.is_restarting = False
        self.is_removed = False


class Container:
    """One start of a container. The next makes another, with the same record and files."""

    def __init__(self, plan: Plan, first: Task, files: Files, sources: Sources, record: Record | None = None) -> None:
        if record is None:
            new_id = first.request.kept_id or plan.new_id()
            name = plan.name or f"job{plan.allocation.job}_{new_id[:6]}"
            record = Record(new_id, name, Settings(first.request, sources.process), self)
        self.record = record
        self.id = record.id
        self.plan = plan
        self.first = first
        self.variables = sources.variables
        self.attachments: Sequence[Attachment] = ()
        self.state: Literal["created", "starting", "running", "ending", "exited"] = "starting"
        # While it is paused, the processes that were stopped for that.
        self.stopped: list[int] | None = None
        self.health: Health | None = None
        self.has_ended = threading.Event()
        # None once they have been removed.
        self.files: Files | None = files
        # Whether a later step goes on with its files, or a task saves them.
        self.is_kept = first.request.reuse not in ("never", "start") or first.request.saves
        self.tasks: list[Task] = []
        self.ranks: set[str] = set()
        # Tasks with an equal key may share it, if their ranks differ.
        self.key: object = None
        self.started = "" if first.request.only_creates else now()
        # For output.py: each copy in the user's home by its source, and what they have been told of those.
        self.copies: dict[str, str] = {}
        self.output_line = ""
        self.followed_until = 0.0
        self.ended = ""
        self.status = 0
        self.is_oom_killed = False
        self.has_filled_disk = False
        self.has_unsaved_output = False
        # Whether a process may run in it that no monitor watches.
        self.may_have_strays = False
        # For one that outlives the job: saves it at its end, and returns what the user has to be told.
        self.last_save: Callable[[], str] | None = None
        # Held while it is built, and while its descriptors are used.
        self.lock = threading.Lock()
        self.failure: SdockerError | None = None
        self.built = builder.Built((), (), {}, "")
        # Its root directory, its namespaces as `built` lists them, and those that root inside has instead.
        self._handles: list[int] = []
        self._inner: int | None = None
        # The others that close when it ends.
        self._own_fds: list[int] = []
        # What it has on its networks, and on the node, while it runs.
        self.links: tuple[Link, ...] = ()
        self.ports = sources.ports

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def log(self) -> Log | None:
        return self.record.log

    @property
    def process(self) -> Process:
        return self.record.settings.process

    @property
    def is_idle(self) -> bool:
        return self.state in ("created", "exited")

    def make_log(self, storage: Storage) -> None:
        """A command without a client needs one even if nothing is to be kept, so that a client can attach."""
        request = self.first.request
        is_stored = self.plan.log_driver != "none"
        if self.log is None and (is_stored or request.detach or request.only_creates):
            size = request.metadata.log_size if is_stored else 0
            self.record.log = Log(f"{storage.directory}/logs/{self.id}", size)

    def _shown_state(self) -> Literal["created", "running", "paused", "exited"]:
        if self.state == "created" or self.state == "exited":
            return self.state
        return "running" if self.stopped is None else "paused"

    def info(self) -> ContainerInfo:
        return ContainerInfo(
            id=self.id,
            name=self.name,
            state=self._shown_state(),
            status=self.status,
            pid=0 if self.is_idle else self.first.monitor,
            created=self.record.created,
            started=self.started,
            ended=self.ended,
            metadata=self.first.request.metadata,
            plan=self.plan.describe(),
            links=self.links or tuple(map(Link, endpoints(self.record.settings.request))),
            ports=() if self.is_idle else self.ports,
            is_oom_killed=self.is_oom_killed,
            health=self.health,
            has_unsaved_files=self.has_unsaved_output,
            signalled=self.record.signalled,
        )

    def root(self) -> int | None:
        """Returns a new descriptor of its root directory, with its mounts, or None if it has ended."""
        with self.lock:
            return os.dup(self._handles[0]) if self._handles else None

    def network_namespace(self) -> int:
        """With its lock held. Returns its own descriptor, which closes when it ends."""
        if not self._handles:
            raise SdockerError(f"container {self.name} is not running", "it has just ended")
        return self._handles[1 + self.built.kinds.index("net")]

    def _user_namespace(self, spaces: Namespaces) -> int | None:
        """Returns the one for its commands. The kernel counts processes by it, so for a limit it is not shared."""
        if not self.plan.pids_limit:
            return spaces.inner(self.plan.ids) if self.plan.ids else None
        self._own_fds.append(fd := spaces.new_inner(self.plan.ids or spaces.own_maps))
        return fd

    def build(
        self, storage: Storage, attachments: Sequence[Attachment], mounts: int | None, waiting: Callable[[], None]
    ) -> None:
        """With its lock held, and that of its files. `mounts` is a copy of the task's mount namespace."""
        assert self.files
        data = {}
        if any(each.mount.image_path for each in attachments):
            from . import data_images

            data = data_images.provide(storage, self.files, attachments, waiting)
        spaces = storage.namespaces
        inner = self._inner = self._user_namespace(spaces)
        lifeline, own_end = os.pipe()
        self._own_fds.append(own_end)
        setup = _driver_setup(self.plan)
        lower = self.files.lower.stack()
        fds = spaces.stage, mounts, inner, lifeline
        order = builder.Order(self.plan, attachments, setup, lower, data, self.files.directory, *fds)
        try:
            answer = spaces.worker.call(functools.partial(builder.build, order), *fds, waiting=waiting)
        finally:
            os.close(lifeline)
        self._handles = [*answer.fds]
        self.built = schema.load(builder.Built, answer.result)
        self.files.note(self.built.traces)

    def _order_disguise(self, line: socket.socket, seen_as: Description) -> None:
        if self._inner and (seen_as.account or not self.plan.ids):
            for fd in (self._inner, *self._handles[1 + len(self.built.kinds) :]):
                shim.say(line, shim.DISGUISE, fd=fd)
            shim.say(line, shim.PROCESSES, self.plan.pids_limit)
        if seen_as.account and self.plan.ids:
            flags = shim.WITH_RANGE if self.plan.has_range else 0
            if self.plan.has_setuid:
                flags |= shim.WITH_SETUID
            shim.say(line, shim.BECOME, flags, ids=(seen_as.account.uid, seen_as.account.gid))

    def _leave_orders(self, line: socket.socket, storage: Storage, task: Task, seen_as: Description) -> None:
        spaces = storage.namespaces
        if self.plan.is_sandbox:
            shim.say(line, shim.EXPENDABLE)
            shim.say(line, shim.PROGRAM, fd=spaces.read_only_shim)
        shim.say(line, shim.NAMESPACE, syscalls.USER_NAMESPACE, spaces.users)
        for kind, fd in zip(self.built.kinds, self._handles[1:], strict=False):
            shim.say(line, shim.NAMESPACE, builder.KINDS[kind], fd)
        if seen_as.identity.gid != os.getgid():
            shim.say(line, shim.GROUP, seen_as.identity.gid)
        self._order_disguise(line, seen_as)
        if self.plan.is_filtered:
            shim.say(line, shim.FILTER, self.plan.may_mount)
        if self.plan.is_sandbox:
            shim.say(line, shim.SANDBOX, ids=privileges.as_bits(self.plan.capabilities))
        if self.log and task.role == "main":
            for stream, end in self.log.ends.items():
                shim.say(line, shim.LOG, stream, end)

    def admit(self, storage: Storage, task: Task, seen_as: Description) -> tuple[socket.socket, socket.socket]:
        """With its lock held. Returns the client's socket to the monitor, and the far end of the task's line."""
        if not self._handles:
            raise SdockerError("the container ended before its command could start", "try again")
        task.line, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        task.line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._leave_orders(task.line, storage, task, seen_as)
        clients, monitors = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with monitors:
            shim.say(task.line, shim.CLIENT, task.role == "guest", monitors.fileno())
        return clients, far_end

    def resize(self, rows: int, columns: int) -> None:
        if self.first.line and self.first.status is None:
            with contextlib.suppress(OSError):
                shim.say(self.first.line, shim.RESIZE, rows << 16 | columns)

    def commands_pids(self) -> set[int]:
        """Returns the processes that its commands have started."""
        roots = self.monitors() | self.strays()
        return {pid for pid in roots | processes.descendants(roots) if not processes.is_shim(pid)}

    def monitors(self) -> set[int]:
        return {task.monitor for task in self.tasks if task.monitor and task.status is None}

    def tell(self, line: str) -> bool:
        """Shows a line on the stderr of a task whose command still runs. Returns whether there is one."""
        for task in self.tasks:
            if task.line and task.status is None and not task.request.detach:
                with contextlib.suppress(OSError), open(shim.as_file(os.fsencode(f"sdocker: {line}\n")), "rb") as file:
                    shim.say(task.line, shim.NOTICE, fd=file.fileno())
                    return True
        return False

    def kill(self, notice: str = "", only: Sequence[Task] = ()) -> None:
        for task in only or self.tasks:
            if notice and task.status is None:
                task.notices.append(notice)
            task.signal(signal.SIGKILL)

    def strays(self) -> set[int]:
        """Returns the processes that have left their monitor, among others. Without an init that is a slow search."""
        if self.built.init:
            return processes.descendants([self.built.init]) if self.may_have_strays else set()
        root = self.root() if self.may_have_strays else None
        if root is None:
            return set()
        found = {*processes.rooted_on(root)}
        os.close(root)
        return found

    def close(self, shares_files: bool) -> None:
        """Ends whatever still runs in it. With `shares_files`, a search would find another container's processes."""
        self.has_ended.set()
        self.kill()
        if self.plan.host_pid and not shares_files:
            processes.send(self.strays() - self.monitors(), signal.SIGKILL)
        with self.lock:
            protocol.close_all(self._own_fds)
            protocol.close_all(self._handles)
        if self.log and self.record.latest is self:
            self.log.finish()
