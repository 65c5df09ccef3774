"""What runs in the background until the job ends, and is then stopped gently.

At a job's end Slurm sends SIGTERM only to tasks. It kills a step's other processes as soon as the step's tasks have
ended, and those of the extern step as soon as no other step is left. A keeper in a step of its own is a task. One in
the extern step starts a step for the purpose, whose task passes Slurm's signals on and ends when the keeper does.
"""

import os
import select
import subprocess
import threading
from collections.abc import Callable

from ..common.errors import SdockerError
from ..launcher import PROGRAM
from ..slurm import steps

# It gets the seconds that it may take, and returns when its service has ended.
Stop = Callable[[float], object]
STEP_SECONDS = 10
# For saving what a service leaves, before Slurm's SIGKILL.
RESERVE_SECONDS = 1.5


class Services:
    def __init__(self, job: int, needs_step: bool) -> None:
        self._job = job
        self._needs_step = needs_step
        self._lock = threading.Lock()
        self._stops: list[Stop] = []
        self._srun: subprocess.Popen[bytes] | None = None
        # The pid of that step's task.
        self.relay = 0

    def _start_step(self) -> None:
        self._srun = steps.start_beside(self._job, "sdocker-services", [PROGRAM, "relay", str(os.getpid())])
        assert self._srun.stdout and self._srun.stderr
        poller = select.poll()
        poller.register(self._srun.stdout, select.POLLIN)
        if not poller.poll(STEP_SECONDS * 1000):
            raise SdockerError(f"Slurm has started no step within {STEP_SECONDS} s")
        line = self._srun.stdout.readline().strip()
        if not line.isdigit():
            raise SdockerError(self._srun.stderr.readline().decode(errors="replace").strip())
        self.relay = int(line)

    def add(self, stop: Stop) -> str:
        """Has `stop` called, in a thread, at the job's end. Returns a warning if Slurm will leave no time for that."""
        with self._lock:
            self._stops.append(stop)
            try:
                if self._needs_step and (self._srun is None or self._srun.poll() is not None):
                    self._start_step()
            except SdockerError as error:
                return f"at the job's end this gets SIGKILL with no stop signal first: {error.message}"
        return ""

    def is_empty(self) -> bool:
        return not self._stops

    def discard(self, stop: Stop) -> None:
        """Forgets a service that has ended."""
        self._stops.remove(stop)

    def stop(self) -> None:
        """Stops them all side by side, and waits for that."""
        threads = [
            threading.Thread(target=stop, args=(steps.kill_wait() - RESERVE_SECONDS,), daemon=True)
            for stop in self._stops.copy()
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
