"""Commands in a running container. Each is the shim's client as a child of ours, with pipes or a terminal."""

import collections
import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
import termios
import threading
import time
import tty
from collections.abc import Callable
from dataclasses import dataclass, field

from ..common.errors import Conflict, NotFound, NotRunning
from ..common.frozen import replace
from ..devices import observe
from ..plan.command import Command
from ..task import run
from ..wire import protocol
from ..wire.run import Process, RunRequest
from . import node, stdio
from .body import Fields, checked
from .http import Answer, BadRequest, Hijack, Request, Response, Routes

# How many are remembered that don't run, and how long their commands and variables may be together.
MAX_IDLE = 10_000
MAX_IDLE_BYTES = 64 * 2**20
# As in Docker, what a command has left in the background may write for this long.
LINGER_SECONDS = 2
# After that, so many reads still empty the pipes, however slowly the client has been reading.
LAST_READS = 32

route = Routes()


@dataclass
class Exec:
    spec: run.ContainerSpec
    # Those of stdin, stdout and stderr that the client wants.
    streams: list[int]
    keys: bytes
    size: tuple[int, int]
    id: str = field(default_factory=lambda: os.urandom(32).hex())
    # Held while it starts, and while its pid or its terminal is used or given up.
    lock: threading.Lock = field(default_factory=threading.Lock)
    pid: int = 0
    terminal: int | None = None
    status: int | None = None

    @property
    def is_running(self) -> bool:
        return bool(self.pid) and self.status is None

    @property
    def weight(self) -> int:
        return sum(map(len, [*self.spec.command.arguments, *self.spec.command.env.values()]))


class Known:
    """Clients never remove an exec, so the oldest are forgotten."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._execs: collections.OrderedDict[str, Exec] = collections.OrderedDict()
        self._bytes = 0

    def add(self, new: Exec) -> None:
        with self._lock:
            for _ in range(len(self._execs)):
                if len(self._execs) < MAX_IDLE and self._bytes < MAX_IDLE_BYTES:
                    break
                oldest = next(iter(self._execs.values()))
                if oldest.is_running:
                    self._execs.move_to_end(oldest.id)
                else:
                    self._bytes -= self._execs.pop(oldest.id).weight
            self._execs[new.id] = new
            self._bytes += new.weight

    def find(self, name: str) -> Exec:
        if found := self._execs.get(name):
            return found
        raise NotFound(f"No such exec instance: {name[:80]}")


known = Known()


def _size(rows: int, columns: int) -> tuple[int, int]:
    if not (0 <= rows < 2**15 and 0 <= columns < 2**15):
        raise BadRequest(f"no terminal has {rows} rows and {columns} columns")
    return rows, columns


def _console_size(fields: Fields) -> tuple[int, int]:
    given = [checked(each, int, "ConsoleSize") for each in checked(fields.raw("ConsoleSize"), list, "ConsoleSize")]
    rows, columns, *_ = *given, 0, 0
    return _size(rows, columns)


@route("POST", "/containers/{name}/exec")
def create(request: Request, name: str) -> Answer:
    fields = Fields(request.json())
    container, settings = node.find(name)
    node.refuse_paused(container)
    if not container.running:
        raise NotRunning(f"container {container.id} is not running")
    if not (arguments := fields.texts("Cmd")):
        raise BadRequest("No exec command specified")
    wanted = RunRequest("", name=container.id, reuse="guest", front_end="docker")
    wanted = replace(wanted, user=fields.text("User"), workdir=fields.text("WorkingDir"))
    env = dict(text.split("=", 1) for text in fields.texts("Env") if "=" in text[1:])
    process = Process(tty=fields.flag("Tty"), ulimits=settings.process.ulimits, cpuset=settings.process.cpuset)
    spec = run.ContainerSpec(wanted, Command(tuple(arguments), "", env, tty=process.tty), process)
    streams = [number for number, key in enumerate(("in", "out", "err")) if fields.flag(f"AttachStd{key}")]
    new = Exec(spec, streams, stdio.detach_keys(fields.text("DetachKeys")), _console_size(fields))
    # Clients send the first two, which Docker reads only from the path and at the start.
    fields.finish("Container", "Detach")
    known.add(new)
    return Response(201, {"Id": new.id})


def _set_size(terminal: int, size: tuple[int, int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def _open_stdio(one: Exec, streams: list[int], theirs: contextlib.ExitStack) -> tuple[list[int], dict[int, int]]:
    """Returns the command's stdio, and our end of each of its streams."""
    ours = {}
    if one.spec.process.tty:
        # The shim relays between this terminal and one in the container, which does the echoing.
        master, slave = os.openpty()
        theirs.callback(os.close, slave)
        tty.setraw(slave)
        _set_size(master, one.size)
        ours[1] = master
        if 0 in streams:
            ours[0] = os.dup(master)
        return [slave] * 3, ours
    ends = [stdio.NULL] * 3
    for stream in streams:
        reading, writing = os.pipe()
        ends[stream], ours[stream] = (reading, writing) if stream == 0 else (writing, reading)
        theirs.callback(os.close, ends[stream])
        # Another of the image's users may open it again, as /dev/stdout.
        os.fchmod(reading, 0o666)
    return ends, ours


def _spawn(one: Exec, streams: list[int]) -> dict[int, int]:
    """Returns our end of each of the command's streams."""
    spec = replace(one.spec, request=replace(one.spec.request, task=observe.task(os.environ)))
    with one.lock, contextlib.ExitStack() as theirs:
        if one.pid:
            raise Conflict(f"exec command {one.id} has already run")
        ends, ours = _open_stdio(one, streams, theirs)
        try:
            with node.as_task() as keeper:
                one.pid = run.spawn(spec, os.environ, keeper, (ends[0], ends[1], ends[2]))
        except BaseException:
            protocol.close_all([*ours.values()])
            raise
        one.terminal = ours[1] if spec.process.tty else None
    return ours


def _collect(one: Exec) -> None:
    with one.lock:
        status = os.waitstatus_to_exitcode(os.waitpid(one.pid, 0)[1])
        one.status = status if status >= 0 else 128 - status


def _read(fd: int) -> bytes:
    """Returns nothing at the stream's end, which a terminal reports as an error."""
    with contextlib.suppress(OSError):
        return os.read(fd, 65536)
    return b""


def _follow(one: Exec, ends: dict[int, int], send: Callable[[bytes, int], None]) -> None:
    """Returns when the command has ended, and has its status. A client asks for that as soon as its stream ends."""
    streams = {fd: stream for stream, fd in ends.items() if stream}
    process = os.pidfd_open(one.pid)
    poller = select.poll()
    waiting = {process, *streams}
    linger = float(LINGER_SECONDS)
    for fd in waiting:
        poller.register(fd, select.POLLIN)
    reads_left = LAST_READS
    while waiting and reads_left:
        if linger <= 0:
            reads_left -= 1
        began = time.monotonic()
        has_ended = one.status is not None
        ready = poller.poll(max(linger, 0) * 1000 if has_ended else None)
        for fd, _ in ready:
            if fd == process:
                _collect(one)
            elif data := _read(fd):
                send(data, streams[fd])
                continue
            poller.unregister(fd)
            waiting.remove(fd)
        if has_ended:
            linger -= time.monotonic() - began
    with one.lock:
        one.terminal = None
        protocol.close_all([process, *streams])


@route("POST", "/exec/{name}/start")
def start(request: Request, name: str) -> Answer:
    one = known.find(name)
    fields = Fields(request.json())
    is_detached = fields.flag("Detach")
    is_raw = fields.flag("Tty")
    if any(size := _console_size(fields)):
        one.size = size
    if is_detached:
        threading.Thread(target=_follow, args=(one, _spawn(one, []), lambda *_: None), daemon=True).start()
        return Response()
    ends = _spawn(one, one.streams)

    def talk(peer: socket.socket, early: bytes) -> None:
        def send(data: bytes, stream: int) -> None:
            """As in Docker, the command goes on if the client goes."""
            if stream in one.streams:
                with contextlib.suppress(OSError):
                    peer.sendall(stdio.framed(data, stream, is_raw))

        if 0 in ends:
            stdio.feed(peer, early, ends[0], one.keys if one.spec.process.tty else b"")
        _follow(one, ends, send)

    return Hijack(talk, stdio.content_type(request, is_raw))


@route("POST", "/exec/{name}/resize")
def resize(request: Request, name: str) -> Answer:
    one = known.find(name)
    with one.lock:
        one.size = _size(request.number("h"), request.number("w"))
        if one.terminal is not None and one.is_running:
            _set_size(one.terminal, one.size)
            os.kill(one.pid, signal.SIGWINCH)
    return Response()


@route("GET", "/exec/{name}/json")
def inspect(_: Request, name: str) -> Answer:
    one = known.find(name)
    first, *rest = one.spec.command.arguments
    process = {"tty": one.spec.process.tty, "entrypoint": first, "arguments": rest, "user": one.spec.request.user}
    return {
        "ID": one.id,
        "ContainerID": one.spec.request.name,
        "Running": one.is_running,
        "ExitCode": one.status,
        "Pid": one.pid,
        "ProcessConfig": process | {"privileged": False},
        "OpenStdin": 0 in one.streams,
        "OpenStdout": 1 in one.streams,
        "OpenStderr": 2 in one.streams,
    }
