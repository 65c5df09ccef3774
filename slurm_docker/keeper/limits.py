"""Holds containers to --memory, and keeps a sandbox from filling the disk.

Slurm's cgroups are root's, so this is done by looking. One thread does it for all of a job's containers. A thousand
idle ones must cost next to nothing, so it mostly reads one number, the memory that the whole job holds: no container
can have passed its limit before that number has risen by as much as the container had left.
"""

import contextlib
import functools
import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable

from ..common import forks
from ..common.errors import SdockerError
from ..common.units import show_size
from ..rootfs import changes
from ..slurm import cgroups
from . import processes
from .container import Container
from .storage import Storage

# Faster than one process touches new pages, or writes to a disk.
BYTES_PER_SECOND = 8 * 2**30
SHORTEST_PAUSE, LONGEST_PAUSE = 0.003, 1.0
# One container may take what another frees, which the job's number doesn't show. So all are looked at in turn too.
SECONDS_PER_CONTAINER = 0.02


def _memory_gauge() -> Callable[[], int]:
    """Returns a function that gives the bytes which the job holds, or without Slurm's cgroups the node."""
    paths = [f"{directory}/memory.stat" for directory in cgroups.job_directories(cgroups.of_process(os.getpid()))]
    path = next(filter(os.path.exists, paths), "/proc/meminfo")
    if path == "/proc/meminfo":
        keys = "AnonPages:|Shmem:"
        unit = 1024
    else:
        keys = "total_rss|total_shmem" if "total_rss" in cgroups.read(path) else "anon|shmem"
        unit = 1
    pattern = re.compile(rf"\n(?:{keys}) +(\d+)")
    return lambda: unit * sum(map(int, pattern.findall(f"\n{cgroups.read(path)}")))


def _kill_largest(container: Container, pids: set[int]) -> None:
    """As with the kernel's limit, an `exec` that takes too much does not end a service that takes little."""
    joined = (task for task in container.tasks if task.role != "main" and task.monitor in container.monitors())
    guests = {task: processes.descendants([task.monitor]) for task in joined}
    rest = pids.difference(*guests.values())
    largest = max([rest, *guests.values()], key=lambda tree: processes.memory(tree, is_exact=False))
    notice = f"the command was killed: it used more than its --memory of {show_size(container.plan.memory_limit)}"
    container.is_oom_killed = True
    container.kill(notice, [task for task in guests if guests[task] is largest])
    processes.send(largest, signal.SIGKILL)
    deadline = time.monotonic() + LONGEST_PAUSE
    while processes.memory(largest, is_exact=False) and time.monotonic() < deadline:
        time.sleep(SHORTEST_PAUSE)


class Watched:
    def __init__(self, container: Container) -> None:
        self.container = container
        # The bytes that it had left at the last look.
        self.room = container.plan.memory_limit
        # It is due again at this rise of the job's memory, or at this time.
        self.due_rise = 0
        self.due_time = 0.0
        # Its processes that have left their monitor, and when they were searched for.
        self.strays: frozenset[int] = frozenset()
        self.searched = 0.0

    def look(self) -> None:
        container = self.container
        if container.built.init or time.monotonic() > self.searched + LONGEST_PAUSE:
            self.strays = frozenset(container.strays())
            self.searched = time.monotonic()
        monitors = container.monitors()
        limit = container.plan.memory_limit
        pids = {*self.strays, *processes.descendants(monitors | self.strays)} - monitors
        used = processes.memory(pids, is_exact=False)
        if used > limit and (used := processes.memory(pids, is_exact=True)) > limit:
            _kill_largest(container, pids)
        self.room = max(limit - used, 0)


class MemoryWatch:
    def __init__(self) -> None:
        self._watched: list[Watched] = []
        self._lock = threading.Lock()
        self._has_new = threading.Event()

    def add(self, container: Container) -> None:
        with self._lock:
            if not self._watched:
                threading.Thread(target=self._run, daemon=True).start()
            self._watched.append(Watched(container))
            self._has_new.set()

    def _look_at_those_due(self, rise: int) -> list[Watched]:
        """Returns those that still run."""
        with self._lock:
            self._has_new.clear()
            self._watched = [each for each in self._watched if each.container.state == "running"]
            watched = self._watched.copy()
        # A few at a time, since each round through all of them has its own cost.
        soon = time.monotonic() + SECONDS_PER_CONTAINER * len(watched) / 20
        due = [each for each in watched if each.due_rise <= rise or each.due_time <= soon]
        # One in which a command has just started is the likeliest to grow.
        for each in sorted(due, key=lambda each: (-len(each.container.tasks), each.room)):
            began = time.thread_time()
            each.look()
            pause = max(each.room / BYTES_PER_SECOND, 4 * (time.thread_time() - began))
            each.due_rise = rise + each.room
            each.due_time = time.monotonic() + max(
                min(pause, LONGEST_PAUSE), SECONDS_PER_CONTAINER * (len(watched) - 1)
            )
        return watched

    def _run(self) -> None:
        gauge = _memory_gauge()
        held = gauge()
        rise = 0
        while watched := self._look_at_those_due(rise):
            due_rise = min(each.due_rise for each in watched)
            due_time = min(each.due_time for each in watched)
            while True:
                pause = min((due_rise - rise) / BYTES_PER_SECOND, due_time - time.monotonic())
                has_new = self._has_new.wait(max(pause, SHORTEST_PAUSE))
                before, held = held, gauge()
                rise += max(held - before, 0)
                if has_new or rise >= due_rise or time.monotonic() >= due_time:
                    break


def _written(upper: str) -> forks.Answer:
    total = 0
    for _, path in changes.of_directory(upper):
        with contextlib.suppress(OSError):
            total += os.lstat(os.fsencode(upper) + b"/" + path).st_blocks * 512
    return forks.Answer(total)


class DiskWatch:
    """When the disk is nearly full, it ends a sandbox that has taken most of what has gone since its start.

    Someone else may be filling the disk, and then no sandbox is to blame. The job frees an ended one's files.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._floor = 0
        self._lock = threading.Lock()
        # The bytes that were free when each started.
        self._free_at_start: dict[Container, int] = {}

    def add(self, container: Container, floor: int) -> None:
        """`floor` is the number of bytes that are to stay free."""
        self._floor = floor
        with self._lock:
            if not self._free_at_start:
                threading.Thread(target=self._run, daemon=True).start()
            self._free_at_start[container] = self._storage.free_space()

    def _size(self, container: Container) -> int:
        with contextlib.suppress(SdockerError):
            if files := container.files:
                work = functools.partial(_written, f"{files.directory}/upper")
                return int(self._storage.namespaces.in_worker(work).result)
        return 0

    def _end_culprits(self, free_at_start: dict[Container, int], free: int) -> None:
        for container in sorted(free_at_start, key=lambda each: -len(each.tasks)):
            gone = free_at_start[container] - free
            if gone > self._floor // 8 and (size := self._size(container)) > gone // 2:
                container.has_filled_disk = True
                where = f"the disk of {self._storage.directory}"
                container.kill(
                    f"the container was killed: it had written {show_size(size)}, and {where} is nearly full"
                )
                return

    def _run(self) -> None:
        free_at_last_search = math.inf
        while True:
            with self._lock:
                living = {each: free for each, free in self._free_at_start.items() if each.state == "running"}
                self._free_at_start = living
                if not living:
                    return
                free_at_start = living.copy()
            free = self._storage.free_space()
            if free >= self._floor:
                free_at_last_search = math.inf
            elif free < free_at_last_search - self._floor // 16:
                free_at_last_search = free
                self._end_culprits(free_at_start, free)
            time.sleep(min(max((free - self._floor) / BYTES_PER_SECOND, 0.1), LONGEST_PAUSE))
