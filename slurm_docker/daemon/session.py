"""One client's conversation with sdockerd."""

import contextlib
import logging
import socket
import threading

from ..common.errors import SdockerError
from ..common.frozen import dataclass
from ..containers import extern, handles, planning, reaper, records, reuse, spares
from ..containers.container import Client, place_task
from ..containers.job import Job
from ..containers.pool import Pool
from ..containers.records import Record
from ..images import builds
from ..images.cache import ImageCache
from ..images.store import ImageStore
from ..plan import references
from ..plan.container import Caller
from ..plan.model import Build, Order
from ..privileged.process import Process
from ..runtime import images, sandbox
from ..runtime.statedir import StateDirectory
from ..slurm import cgroups
from ..wire import protocol, schema, shim_protocol
from ..wire.config import Config
from ..wire.run import RunRequest, Started, TaskView
from ..wire.values import Login
from . import callers, handlers, health
from .connection import Connection, refuse

REQUEST_SECONDS = 10
SO_PEERPIDFD = 77
_one_health_check = threading.Lock()
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """What all sessions share."""

    state: StateDirectory
    pool: Pool
    cache: ImageCache


def _peer_process(connection: socket.socket, pid: int) -> Process:
    try:
        return Process(pid, connection.getsockopt(socket.SOL_SOCKET, SO_PEERPIDFD))
    except OSError:
        # Before Linux 6.5. A reused pid is caught when its ids are compared with the socket's.
        return Process(pid)


class Session:
    def __init__(self, connection: socket.socket, config: Config, node: Node) -> None:
        self.connection, self.config, self.node = connection, config, node
        self.channel = Connection(connection)
        self.cleanup = contextlib.ExitStack()

    def serve(self) -> None:
        """A refusal goes out before the cleaning up, which can take a while."""
        with self.cleanup, self.connection:
            try:
                self._dispatch()
            except (protocol.Hangup, ProcessLookupError):
                refuse(self.connection, sandbox.lost())
            except SdockerError as error:
                refuse(self.connection, error)
            except Exception as error:
                log.exception("a request failed")
                refuse(self.connection, SdockerError(f"sdockerd failed: {error}", "tell the admins; its log has more"))
            with contextlib.suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    def _dispatch(self) -> None:
        pid, self.uid, self.gid = sandbox.peer(self.connection)
        self.process = self.cleanup.enter_context(contextlib.closing(_peer_process(self.connection, pid)))
        kind, body, _ = protocol.receive(self.connection, protocol.MAX_REQUEST, REQUEST_SECONDS)
        self.connection.settimeout(None)
        self.channel.pidfd = self.process.pidfd
        self.store = ImageStore(self.config, self.node.state, self.node.cache, self.uid, self.channel)
        with self.store.held:
            if kind == "run":
                self._run(schema.load(RunRequest, body))
            else:
                protocol.send(self.connection, "done", self._answer(kind, body))

    def _answer(self, kind: str, body: object) -> object:
        if kind == "gpus":
            task = schema.load(TaskView, body)
            return planning.task_gpus(self.config, self._identify(task.variables.get("SLURM_JOB_ID", "")), task, False)
        if kind == "health":
            # Anyone may ask, and each answer costs root some work.
            with _one_health_check:
                return [*health.check(self.config, planning.INVENTORY, True)]
        if kind in handlers.ON_CONTAINERS:
            order = schema.load(Order, body)
            return handlers.ON_CONTAINERS[kind](self._job(self._identify(order.job)), order, self.channel)
        if kind == "export":
            handlers.export(self._job(self._identify("")), self.store, schema.load(Order, body), self.channel)
            return None
        if kind == "rmi":
            self.node.pool.spares.drop_all(self.uid)
        if kind in handlers.ON_IMAGES:
            return handlers.ON_IMAGES[kind](self.store, schema.load(Order, body), self.channel)
        if kind == "build":
            wanted, allocation = schema.load(Build, body), self._identify("").allocation
            return builds.build(self.store, wanted, allocation, self.channel.data, self.channel.on_hangup)
        if kind == "check-login":
            login = schema.load(Login, body)
            references.check_registry(login.registry, self.config)
            return images.check_login(self.store.engine, login)
        raise SdockerError(f"sdockerd knows no request {kind[:40]!r}", "after an upgrade, restart sdockerd")

    def _identify(self, claimed_job: str) -> Caller:
        self.cgroups = cgroups.of_membership(self.process.read("cgroup"))
        place = cgroups.locate(self.cgroups)
        if place is None:
            raise callers.outside_job(claimed_job)
        self.place = place
        return callers.describe(
            self.process, self.uid, self.gid, cgroups.allocation(self.cgroups, place.job, place.step)
        )

    def _job(self, caller: Caller) -> Job:
        return Job(self.config, self.node.pool, caller.allocation.job, self.uid, self.channel.progress)

    def _client(self, request: RunRequest) -> Client:
        destination = cgroups.of_extern_step(self.cgroups, self.place) if request.detach else self.cgroups
        if destination is None:
            raise SdockerError(
                "-d needs the job's extern step, which this site's jobs don't have",
                "run it in the background with &, or ask the admins for PrologFlags=Contain",
            )
        if request.detach and not request.dry_run:
            extern.provide(self.place.job, destination)
        client = Client(self.process, destination, self.place.step_cgroup, request, ())
        self.cleanup.callback(client.close)
        return client

    def _run(self, request: RunRequest) -> None:
        caller = self._identify(request.task.variables.get("SLURM_JOB_ID", ""))
        self.channel.quiet = request.quiet
        job, client = self._job(caller), self._client(request)
        decision = reuse.decide(job, self.store, caller, request)
        protocol.send(self.connection, "plan", decision.plan)
        if request.dry_run:
            return
        kind, body, fds = protocol.receive(
            self.connection, protocol.MAX_REQUEST, None, protocol.MAX_HANDLES, handles.require_path_only
        )
        with contextlib.ExitStack() as offered:
            offered.callback(protocol.close_all, fds)
            if kind != "handles":
                raise SdockerError(f"expected handles, not {kind[:40]!r}")
            if decision.joins:
                self._join(decision.joins, client, caller)
                return
            client.attachments = handles.check(decision.plan, body, fds, self.config)
            container, turn = self.cleanup.enter_context(self.node.pool.started(self.config, decision.plan, client))
            with container.add_task(decision.plan, client, turn) as task:
                started = Started(container.record.id, self.node.pool.cpus_for(client), container.warnings)
                protocol.send(self.connection, "task", started, [task.fileno()])
        self.connection.close()
        self.store.held.close()
        with contextlib.suppress(SdockerError):
            reuse.retire(job, decision)
        # A spare costs CPU time, so it waits for the command's end, unless the last one has paid off.
        if client is container.clients[0] and (container.was_spare or client.holder.wait(spares.SECONDS)):
            self.node.pool.spares.offer(self.config, decision.plan, client, turn)
        client.holder.wait()

    def _join(self, record: Record, client: Client, caller: Caller) -> None:
        role = shim_protocol.MEMBER if record.is_reusable and client.request.reuse != "guest" else shim_protocol.GUEST
        with reaper.turn(record), sandbox.knock(record.door) as control:
            if (records.load(record.container) or record).is_sealed:
                raise SdockerError(f"{record.name} is being saved", "try again when that step has ended")
            held = sandbox.hold_task(control, caller.hard_limits, role)
        with place_task(record, client, *held) as task:
            protocol.send(self.connection, "task", Started(record.id), [task.fileno()])
