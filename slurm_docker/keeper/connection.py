"""The keeper's side of one client's connection."""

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
from ..wire.store import MAX_FILES
from . import callers

T = TypeVar("T")
CREDENTIALS = struct.Struct("=iII")


class Connection:
    def __init__(self, peer: socket.socket, own_place: cgroups.Place) -> None:
        self.socket = peer
        self.pid, self.uid, _ = CREDENTIALS.unpack(
            peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
        )
        self._own_place = own_place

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

    def receive(self, kind: type[T]) -> tuple[T, list[int]]:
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
            self.send(protocol.Progress(line))
        elif self.has_closed():
            raise protocol.Hangup("the client has gone")
