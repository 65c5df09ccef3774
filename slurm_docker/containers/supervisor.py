"""A container's first process, the shim's supervisor, as any sdockerd finds it again. Nothing here needs Docker."""

import contextlib
import glob
import os
import signal
import socket
from collections.abc import Iterator, Sequence

from ..common.errors import SdockerError
from ..privileged.process import Process
from ..privileged.seal import seal
from ..runtime import sandbox
from ..wire.container_record import Record

EXEC_SOCKETS = "/run/sdocker/exec"
KILL_SECONDS = 10


def prepare_directory() -> None:
    os.makedirs(EXEC_SOCKETS, 0o700, exist_ok=True)
    # Release 0.1 had them here. A socket is found by its inode, so it can move.
    for path in glob.glob("/run/sdocker/doors/*"):
        os.rename(path, f"{EXEC_SOCKETS}/{os.path.basename(path)}")


class Supervisor:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.exec_socket = f"{EXEC_SOCKETS}/{record.id[:32]}"

    @contextlib.contextmanager
    def process(self) -> Iterator[Process | None]:
        """None once it has ended."""
        with contextlib.ExitStack() as stack:
            try:
                process = stack.enter_context(contextlib.closing(Process(self.record.shim_pid)))
                is_same = process.birth() == self.record.shim_birth
            except OSError:
                is_same = False
            yield process if is_same else None

    @contextlib.contextmanager
    def mount_namespace(self) -> Iterator[int | None]:
        """None once it has ended."""
        with self.process() as process, contextlib.ExitStack() as stack:
            namespace = None
            with contextlib.suppress(OSError):
                if process:
                    stack.callback(os.close, namespace := process.mount_namespace())
            yield namespace

    def has_ended(self, within: float = 0) -> bool:
        with self.process() as process:
            return process is None or process.wait(within)

    def is_idle(self) -> bool:
        """Whether it runs with no task, as it does while its files are saved."""
        with self.process() as process, contextlib.suppress(OSError):
            return process is not None and not process.read(f"task/{process.pid}/children")
        return False

    def signal(self, number: int) -> None:
        """The shim passes it on to the container's own command."""
        with self.process() as process:
            if process:
                process.queue_signal(number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        if not self.has_ended(KILL_SECONDS):
            raise SdockerError(f"its process {self.record.shim_pid} outlived SIGKILL by {KILL_SECONDS} s")

    def seal(self) -> bool:
        with self.process() as process:
            return process is not None and seal(process)

    def stop_lingering(self) -> None:
        """Lets it end when it has no task."""
        with contextlib.suppress(SdockerError, OSError), sandbox.connect(self.exec_socket) as control:
            sandbox.linger(control, False)

    def hold_task(self, hard_limits: Sequence[int], role: int) -> tuple[socket.socket, int]:
        with sandbox.connect(self.exec_socket) as control:
            return sandbox.hold_task(control, hard_limits, role)

    def remove_exec_socket(self) -> None:
        # By the start of the ID, which is all that is known of a container whose record can't be read.
        for path in glob.glob(f"{EXEC_SOCKETS}/{self.record.container[-12:]}*"):
            with contextlib.suppress(OSError):
                os.unlink(path)
