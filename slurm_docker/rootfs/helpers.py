"""sdockerd's side of a fork server: the mount helper's, or the one that parses for tasks."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import SdockerError
from ..privileged import children
from ..privileged.process import Process
from ..wire import protocol, schema
from ..wire.helpers import Descriptors

PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
PROGRAM = "import sys; sys.path.append(sys.argv[1]); from slurm_docker.{} import main; main()"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SECONDS = 60


class TooSlow(SdockerError):
    """A file system hangs."""


class Helper:
    """A process that does one job."""

    def __init__(self, channel: socket.socket, process: Process) -> None:
        self._channel, self.process = channel, process
        self.is_done = False

    def give(self, job: object, handles: Sequence[int | None] = ()) -> None:
        fds = [*{fd for fd in handles if fd is not None}]
        try:
            for start in range(0, len(fds), children.MAX_FDS):
                some = fds[start : start + children.MAX_FDS]
                protocol.send(self._channel, Descriptors(tuple(some)), some)
            protocol.send(self._channel, job)
        except protocol.Hangup:
            raise SdockerError("the mount helper was killed", "try again") from None

    def let_go(self) -> socket.socket:
        """It goes on by itself, in a job's cgroups. Returns the channel."""
        self.is_done = True
        return self._channel.dup()

    def answer(self, waiting: Callable[[], None], seconds: float | None = SECONDS) -> children.Answer:
        """`waiting` is called now and then, and raises to give up."""
        poller, started = select.poll(), time.monotonic()
        poller.register(self._channel, select.POLLIN)
        while not poller.poll(500):
            waiting()
            if seconds and time.monotonic() > started + seconds:
                raise TooSlow(f"mounting took more than {seconds} s", "does one of the file systems hang?")
        frame = children.receive(self._channel)
        self.is_done = True
        return children.Answer(schema.load(protocol.Done, frame.body).result, frame.fds)


class Helpers:
    def __init__(self, module: str = "rootfs.jobs") -> None:
        self._program = PROGRAM.format(module)
        self._lock = threading.Lock()
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        # The channel to a helper that was forked ahead of need.
        self._spare: socket.socket | None = None

    def start(self) -> socket.socket:
        """The process that forks the helpers, unless it runs. It ends when we do."""
        with self._lock:
            if self._parent is None or self._parent[0].poll() is not None:
                ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with theirs:
                    argv = [sys.executable, "-I", "-S", "-X", "utf8", "-c", self._program, PACKAGES]
                    quiet = subprocess.DEVNULL
                    env = {"PATH": SYSTEM_PATH}
                    self._parent = (
                        subprocess.Popen(argv, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, env=env),
                        ours,
                    )
            return self._parent[1]

    def _fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.start(), [b" "], [theirs.fileno()])
        return ours

    def keep_one_ready(self) -> None:
        """For one thread."""
        self.start()
        if self._spare is None:
            self._spare = self._fork()

    def _take(self) -> socket.socket:
        with self._lock:
            spare, self._spare = self._spare, None
        if spare:
            poller = select.poll()
            poller.register(spare, select.POLLRDHUP)
            if not poller.poll(0):
                return spare
            spare.close()
        return self._fork()

    @contextlib.contextmanager
    def one(self) -> Iterator[Helper]:
        with self._take() as ours:
            greeting = children.receive(ours)
            pid = schema.load(int, schema.load(protocol.Done, greeting.body).result)
            with contextlib.closing(Process(pid, greeting.fds[0])) as process:
                helper = Helper(ours, process)
                try:
                    yield helper
                finally:
                    # It may be stuck in a hung file system, so nothing waits for its end.
                    with contextlib.suppress(ProcessLookupError):
                        if not helper.is_done and not process.wait(0):
                            os.killpg(pid, signal.SIGKILL)

    def call(
        self, job: object, handles: Sequence[int | None], waiting: Callable[[], None], seconds: float | None = SECONDS
    ) -> children.Answer:
        with self.one() as helper:
            helper.give(job, handles)
            return helper.answer(waiting, seconds)
