"""The keeper's side of one client's connection."""

import contextlib
import functools
import select
import socket
import struct
from collections.abc import Sequence
from typing import TypeVar

from ..common.errors import OutsideJob, SdockerError
from ..plan.container import Caller
from ..slurm import cgroups
from ..wire import addresses, protocol, schema
from ..wire.driver import Inventory
from ..wire.run import Description, RunRequest, Sources, Started
from ..wire.store import MAX_FILES
from ..wire.values import Image
from . import callers

T = TypeVar("T")
CREDENTIALS = struct.Struct("=iII")


class Connection:
    """For a task that runs no Python, cli/delegated.py has a subclass that does the task's part itself."""

    def __init__(self, peer: socket.socket, own_place: cgroups.Place) -> None:
        self.socket = peer
        self.pid, self.uid, _ = CREDENTIALS.unpack(
            peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
        )
        self._own_place = own_place
        # This is closed when the request has been dealt with.
        self.cleanup = contextlib.ExitStack()
        # This is closed after that, once it is clear that the keeper goes on.
        self.farewell = contextlib.ExitStack()

    @functools.cached_property
    def place(self) -> cgroups.Place:
        """The client's step. A process of the user's that is not in the job must not get its GPUs."""
        if self._own_place.job == addresses.NO_JOB:
            # What such a keeper starts for a job would be outside the job's limits.
            if cgroups.locate(cgroups.of_process(self.pid)):
                raise SdockerError("this keeper serves only processes that are in no job")
            return self._own_place
        if not self._own_place.step_cgroup:
            # Slurm uses no cgroups here, so a process can have all that the job has in any case.
            return self._own_place._replace(step=cgroups.step_by_variables(self.pid))
        place = cgroups.locate(cgroups.of_process(self.pid))
        if place is None or place.job != self._own_place.job:
            raise OutsideJob
        return place

    def caller(self) -> Caller:
        return callers.describe(self.pid, self.place)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        protocol.send(self.socket, message, fds)

    def _receive(self, kind: type[T]) -> tuple[T, list[int]]:
        frame = protocol.receive(self.socket, protocol.MAX_REPLY, max_fds=MAX_FILES)
        return schema.load(kind, frame.body), frame.fds

    def data(self, chunk: bytes, stream: int = 1) -> None:
        protocol.send_data(self.socket, chunk, stream)

    def has_closed(self, within: float | None = 0) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLRDHUP)
        return bool(poller.poll(None if within is None else within * 1000))

    def progress(self, line: str = "") -> None:
        """Shows the line, if there is one. Raises if the client has gone, and so ends a wait on its behalf."""
        if line:
            self.tell(protocol.Progress(line))
        elif self.has_closed():
            raise protocol.Hangup("the client has gone")

    def warn(self, text: str) -> None:
        self.tell(protocol.Progress(f"warning: {text}", is_warning=True))

    def tell(self, progress: protocol.Progress) -> None:
        self.send(progress)

    def inventory(self) -> Inventory:
        """Returns the GPUs that NVML shows under the task's device filter."""
        self.send(protocol.AskInventory())
        return self._receive(Inventory)[0]

    def usable(self, paths: Sequence[str]) -> Sequence[str]:
        """Returns those of these devices that the task may open."""
        self.send(protocol.UsableDevices(tuple(paths)))
        return self._receive(protocol.UsableDevices)[0].paths

    def image(self, request: RunRequest) -> tuple[Image, list[int]]:
        """Returns the request's image, with a descriptor of each of its parts."""
        self.send(protocol.AskImage())
        return self._receive(Image)

    def sources(self, plan: Description, users: int) -> tuple[Sources, list[int]]:
        """Shows the task its plan, and returns what it has found at the mounts' sources.

        A task whose mounts differ from ours adds a copy of them, which it makes in the user namespace `users`.
        """
        self.send(plan, [users])
        return self._receive(Sources)

    def started(self, started: Started, fds: Sequence[int] = ()) -> None:
        self.send(started, fds)
