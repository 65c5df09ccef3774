"""Finds the job's keeper, has one started if there is none, and talks to it."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

from ..common.errors import NotFound, OutsideJob, SdockerError, tell
from ..images.callbacks import User
from ..plan import networks
from ..rootfs import sources
from ..slurm import cgroups
from ..wire import addresses, protocol, schema, sdockerd
from ..wire.run import Description, Process, RunRequest, Sources, Started, TaskView
from ..wire.store import MAX_FILES
from ..wire.values import Port, Selection

if TYPE_CHECKING:
    from ..wire.operations import ContainerInfo, Operation

T = TypeVar("T")
# `run` prefers its step's keeper, so that all ranks get the same. What must outlive the step needs the job's.
Need = Literal["step", "any", "lasting"]
ATTEMPTS = 5
# The socket from entry.c on which the step's other ranks wait until we have started a keeper, or have failed to.
turn: list[int] = []


def needs_keeper(what: str) -> SdockerError:
    return SdockerError(
        f"{what} can't be had in direct mode",
        "there a container ends and goes with its command; unset SDOCKER_MODE, or ask the admins for user namespaces",
    )


def need_of(request: RunRequest) -> Need:
    if request.reuse == "start" or (request.reuse in ("guest", "exec") and not request.detach):
        return "any"
    return "lasting" if request.detach or request.only_creates or request.name or networks.uses_own(request) else "step"


def with_volumes_located(request: RunRequest) -> RunRequest:
    if not any(mount.volume for mount in request.mounts):
        return request
    # Only a container with a volume pays for loading this.
    from ..images import volumes

    return volumes.located(request)


def _call(address: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(address) == 0:
        _, uid, _ = struct.unpack("=iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid in (0, os.getuid()):
            return connection
    connection.close()
    return None


def _start(place: cgroups.Place, need: Need) -> None:
    """A task uses a keeper only if that will outlast it."""
    try:
        if sdockerd.is_installed() and sdockerd.start_keeper():
            return
    except sdockerd.Down:
        pass
    # Only a task that starts a keeper pays for loading it.
    from . import own

    if need == "lasting":
        own.start_in_own_step(place.job)
    else:
        own.start_here(place.job, place.step)


def _connect_outside() -> socket.socket:
    """A user's processes that are in no job share a keeper. It is no job's, and ends with its last client."""
    for _ in range(ATTEMPTS):
        if connection := _call(addresses.of_own_keeper(addresses.NO_JOB, addresses.LOGIN)):
            return connection
        from . import own

        own.start_here(addresses.NO_JOB, addresses.LOGIN)
    raise SdockerError("your keeper ends as soon as it has started", "`sdocker doctor` checks this node")


def connect(need: Need, is_anywhere: bool = False) -> socket.socket:
    place = cgroups.own_place()
    if place is None and is_anywhere:
        return _connect_outside()
    if place is None:
        raise OutsideJob(os.environ.get("SLURM_JOB_ID", ""))
    lasting = [
        addresses.of_own_keeper(place.job, addresses.JOB),
        addresses.of_sites_keeper(place.job, os.getuid(), os.getgid()),
    ]
    own = addresses.of_own_keeper(place.job, place.step)
    if need == "step" and place.step == addresses.BATCH:
        need = "any"
    candidates = {"step": [own, *lasting], "any": [*lasting, own], "lasting": lasting}[need]
    try:
        for _ in range(ATTEMPTS):
            if connection := next(filter(None, map(_call, candidates)), None):
                return connection
            _start(place, need)
    finally:
        protocol.close_all(turn)
    raise SdockerError("the job's keeper ends as soon as it has started", "`sdocker doctor` checks this node")


def _show(data: bytes, stream: int) -> None:
    if stream == 0:
        return
    file = sys.stderr if stream == 2 else sys.stdout
    file.buffer.write(data)
    file.flush()


class Keeper:
    def __init__(
        self,
        user: User | None = None,
        need: Need = "any",
        connection: socket.socket | None = None,
        is_anywhere: bool = False,
    ) -> None:
        """With a `connection`, this is a child of that keeper's, and has its mounts. `is_anywhere` needs no job."""
        self.user = user or User()
        self.mode = "site" if sdockerd.is_installed() else "user"
        # The descriptors that came with the answers.
        self.handles: list[int] = []
        self._need: Need = need
        self._is_anywhere = is_anywhere
        self._has_keepers_mounts = connection is not None
        self._unused: socket.socket | None = connection or connect(need, is_anywhere)
        self._request = RunRequest("")
        # The address of the keeper that got the last request.
        self._asked = ""

    def _serve(self, frame: protocol.Frame) -> bool:
        """Does what the keeper asks for on the way to its answer. Returns whether this was such a message."""
        if frame.holds(protocol.Progress):
            progress = schema.load(protocol.Progress, frame.body)
            (tell if progress.is_warning else self.user.progress)(progress.line)
        elif frame.holds(protocol.AskImage):
            image, parts = self.user.image(self._request)
            try:
                protocol.send(self.connection, image, parts)
            finally:
                protocol.close_all(parts)
        elif frame.holds(protocol.UsableDevices):
            paths = schema.load(protocol.UsableDevices, frame.body).paths
            protocol.send(self.connection, protocol.UsableDevices(tuple(self.user.usable(paths))))
        elif frame.holds(protocol.AskInventory):
            protocol.send(self.connection, self.user.inventory())
        elif frame.holds(protocol.Handle):
            self.handles += frame.fds
        else:
            return False
        return True

    def _await_farewell(self) -> None:
        """A keeper in this step may end now, and has to be gone before we are, or Slurm sleeps for a second."""
        with contextlib.suppress(OSError):
            self.connection.recv(1)

    def _next(self) -> protocol.Frame:
        """Returns the answer, or Data."""
        try:
            while self._serve(frame := protocol.receive(self.connection, protocol.MAX_REPLY, max_fds=MAX_FILES + 3)):
                pass
        except protocol.Hangup:
            raise protocol.Hangup("the job's keeper went away before it had answered", "try again") from None
        if frame.holds(protocol.Failure):
            self._await_farewell()
            raise schema.load(protocol.Failure, frame.body).error()
        return frame

    def _exchange(self, message: object, fds: Sequence[int] = ()) -> protocol.Frame:
        # A refusal may be waiting to be read.
        with contextlib.suppress(protocol.Hangup):
            protocol.send(self.connection, message, fds)
        return self._next()

    def _steps_keeper(self) -> socket.socket | None:
        """Calls our step's own keeper, unless we have just asked it. It has what was started before the job's came."""
        place = cgroups.own_place() if self._need == "any" and not self._has_keepers_mounts else None
        if place is None:
            return None
        address = addresses.of_own_keeper(place.job, place.step)
        return _call(address) if address != self._asked else None

    def _open(self, request: object) -> protocol.Frame:
        try:
            return self._send_first(request)
        except NotFound as error:
            # Its subclasses are for a container that was found, or for an image.
            self._unused = self._steps_keeper() if type(error) is NotFound else None
            if self._unused is None:
                raise
        self.connection.close()
        return self._send_first(request)

    def _send_first(self, request: object) -> protocol.Frame:
        """A step's keeper ends with its last client, and so may end just as we come."""
        for attempt in range(ATTEMPTS):
            self.connection, self._unused = self._unused or connect(self._need, self._is_anywhere), None
            self._asked = self.connection.getpeername()
            try:
                return self._exchange(request)
            except protocol.Hangup:
                self.connection.close()
                if self._has_keepers_mounts or attempt == ATTEMPTS - 1:
                    raise
        raise AssertionError

    def _data(self, frame: protocol.Frame) -> tuple[bytes, int]:
        header = schema.load(protocol.Data, frame.body)
        return protocol.receive_data(self.connection, header), header.stream

    def hold(self, operation: "Operation[T]", show: Callable[[bytes, int], None] = _show) -> T:
        """Asks, and leaves the connection open."""
        frame = self._open(operation)
        while frame.holds(protocol.Data):
            show(*self._data(frame))
            frame = self._next()
        result: T = schema.load(operation.result_type(), schema.load(protocol.Done, frame.body).result)
        return result

    def ask(self, operation: "Operation[T]") -> T:
        result = self.hold(operation)
        self._await_farewell()
        self.connection.close()
        return result

    def follow(self, operation: "Operation[T]") -> Generator[tuple[bytes, int], None, T]:
        """Yields each piece of Data with its stream, and returns the result."""
        frame = self._open(operation)
        with self.connection:
            while frame.holds(protocol.Data):
                yield self._data(frame)
                frame = self._next()
        result: T = schema.load(operation.result_type(), schema.load(protocol.Done, frame.body).result)
        return result

    def download(self, operation: "Operation[None]") -> Iterator[bytes]:
        return (data for data, _ in self.follow(operation))

    def containers(self, ended_too: bool) -> "list[ContainerInfo]":
        """Returns all that this process can name, the newest first."""
        from ..wire.operations import ListContainers

        found = self.ask(ListContainers(ended_too))
        self._unused = self._steps_keeper()
        if self._unused:
            found += self.ask(ListContainers(ended_too))
        # If the step's keeper has just ended, the job's has answered twice.
        return [*{each.id: each for each in found}.values()]

    def gpus(self, task: TaskView) -> Selection:
        from ..wire.operations import ListGpus

        return self.ask(ListGpus(task))

    def first_node(self) -> str:
        from ..wire.operations import LocateRankZero

        return self.ask(LocateRankZero())

    def plan(self, request: RunRequest) -> Description:
        self._request = with_volumes_located(request)
        frame = self._open(self._request)
        self.handles += frame.fds
        return schema.load(Description, frame.body)

    def _copy_of_mounts(self) -> list[int]:
        """A container is built from its task's mounts, which Slurm or a plugin may have made its own."""
        if self._has_keepers_mounts:
            return []
        from ..common import forks, syscalls
        from ..rootfs import namespaces

        def copy() -> forks.Answer:
            with forks.doing("enter the job's user namespace", "run sdocker outside user namespaces of your own"):
                syscalls.enter_namespace(self.handles[0], syscalls.USER_NAMESPACE)
                return forks.Answer(fds=[namespaces.copy_of_mounts()])

        return [*forks.call(copy, self.handles[0]).fds]

    def start(
        self,
        opened: sources.Opened,
        variables: Mapping[str, str],
        process: Process,
        ports: tuple[Port, ...],
    ) -> tuple[list[int], Started]:
        """Returns the socket to the monitor, and the task's line if the monitor is still to be started."""
        mounts = self._copy_of_mounts() if opened else []
        with self.connection:
            answer = self._exchange(Sources(sources.described(opened), {**variables}, process, ports), mounts)
        protocol.close_all(mounts)
        return answer.fds, schema.load(Started, answer.body)
