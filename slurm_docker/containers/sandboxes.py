"""Blank sandboxes, of which a few are kept ready. One belongs to no job until a task takes it, and is used once.

It needs no record until then: it ends when our connection to it closes, and the reaper removes what Docker keeps.
"""

import contextlib
import select
import socket
import threading

from ..common.errors import SdockerError
from ..privileged.process import Process
from ..runtime import containers, sandbox, shapes
from ..runtime.api import Engine
from ..runtime.shapes import Shape
from ..runtime.statedir import StateDirectory
from ..wire.config import Config
from ..wire.values import Mount
from . import records


class Sandbox:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.id = shape, sandbox.new_id()
        self.name = records.sandbox_name(self.id[:12])
        self.control: socket.socket | None = None
        self.pid, self.birth = 0, ""

    def start(self, engine: Engine, state: StateDirectory) -> socket.socket:
        """Unless it runs already."""

        def starter(entrypoint: list[str], mounts: list[Mount], listener: socket.socket) -> socket.socket:
            pid = containers.start_blank(engine, self.name, shapes.configuration(self.shape, entrypoint, mounts))
            if not pid:
                raise sandbox.lost()
            with contextlib.closing(Process(pid)) as shim, contextlib.ExitStack() as on_failure:
                # Docker's start returns when runc is about to execute the shim, and the call shows that it has.
                control = on_failure.enter_context(sandbox.accept(listener, shim.pidfd))
                if sandbox.peer(control)[0] != pid:
                    raise sandbox.lost()
                self.pid, self.birth = pid, shim.birth()
                on_failure.pop_all()
            return control

        self.control = self.control or sandbox.start(state, starter)
        return self.control

    def is_lost(self) -> bool:
        poller = select.poll()
        if self.control:
            poller.register(self.control, 0)
        return bool(poller.poll(0))

    def close(self) -> None:
        if self.control:
            self.control.close()


class Sandboxes:
    def __init__(self, state: StateDirectory) -> None:
        self._state, self._lock = state, threading.Lock()
        self._ready: list[Sandbox] = []
        # Those that we still have a use for.
        self.names: set[str] = set()
        # How many Docker could not be made to remove, so far.
        self.strays = 0

    def _new(self, shape: Shape) -> Sandbox:
        self.names.add((new := Sandbox(shape)).name)
        return new

    def take(self, shape: Shape) -> Sandbox:
        """One that is ready, or else one that has yet to be started. The caller hands it to `let_go`."""
        with self._lock:
            ready = next((each for each in self._ready if each.shape == shape and not each.is_lost()), None)
            if ready:
                self._ready.remove(ready)
        return ready or self._new(shape)

    def let_go(self, used: Sandbox) -> None:
        used.close()
        self.names.discard(used.name)

    def _discard(self, engine: Engine, unused: Sandbox) -> None:
        self.let_go(unused)
        try:
            containers.remove(engine, unused.name)
        except SdockerError:
            self.strays += 1

    def refill(self, config: Config, engine: Engine) -> None:
        count = config.docker.spare_sandboxes * config.docker.spare_containers * ("host" in config.networks.allow)
        wanted = shapes.usual(config) * count
        with self._lock:
            before, self._ready, stale = self._ready, [], []
            for each in before:
                if each.shape in wanted and not each.is_lost():
                    wanted.remove(each.shape)
                    self._ready.append(each)
                else:
                    stale.append(each)
        for each in stale:
            self._discard(engine, each)
        for shape in wanted:
            new = self._new(shape)
            try:
                new.start(engine, self._state)
            except BaseException:
                self._discard(engine, new)
                raise
            with self._lock:
                self._ready.append(new)
