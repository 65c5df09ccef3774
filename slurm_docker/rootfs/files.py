"""Images in squashfs files as lower parts of overlays. Each is mounted once for a job's ranks and steps."""

import contextlib
import hashlib
import os
import select
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ..common.errors import SdockerError
from ..wire import helpers as jobs
from ..wire import protocol, schema
from ..wire.values import IdMaps, Image
from . import workdir
from .helpers import TooSlow
from .requester import Requester

# For the next step. After a longer pause, the time that a mount takes no longer matters.
LINGER_SECONDS = 60
MAX_PER_JOB = 64


class Key(NamedTuple):
    job: int
    files: str
    # The job's run, the step if the servers end with that, and the ids that the files are seen with.
    rest: object


@dataclass
class Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    last_use: float = field(default_factory=time.monotonic)
    # The task's own, so that another view can be mounted even after the file has been replaced.
    files: list[int] = field(default_factory=list)
    lower: jobs.Lower | None = None
    settings: Image | None = None

    def is_usable(self) -> bool:
        poller = select.poll()
        for server in self.lower.files.servers if self.lower and self.lower.files else ():
            poller.register(server, select.POLLIN)
        return self.lower is not None and self.settings is not None and not poller.poll(0)

    def unmount(self) -> None:
        """The servers end when the last container on them has."""
        protocol.close_all([*self.lower.handles] if self.lower else [])
        self.lower = self.settings = None


def read_image(task: Requester, lower: jobs.Lower, user: str = "") -> jobs.ImageFacts:
    answer = task.call(lambda caller: jobs.ReadImage(caller, user, lower), lower.handles)
    return schema.load(jobs.ImageFacts, answer.result)


def _mount(task: Requester, files: Sequence[int], maps: IdMaps | None) -> jobs.Lower:
    cgroups = task.lasting_cgroups() or task.cgroups
    mounts, users, *servers = task.call(lambda caller: jobs.MountFiles(caller, tuple(files), maps), files, cgroups).fds
    return jobs.Lower(files=jobs.MountedFiles(mounts, users, tuple(servers)))


def _unpack(task: Requester, files: Sequence[int], key: str) -> jobs.Lower:
    """Once for the job, whichever step and view ask for it."""
    store = task.store
    name = f"{task.allocation.job}-{hashlib.sha256(os.fsencode(f'{task.identity.uid} {key}')).hexdigest()[:16]}"
    path = f"{workdir.of(store.config, store.engine)}/unpacked/{name}"

    def make(partial: str) -> None:
        store.make_room()
        task.call(lambda caller: jobs.UnpackFiles(caller, tuple(files), partial), files, task.cgroups, seconds=None)

    store.state.once(path, lambda: workdir.make_once(path, make), task.waiting, share_failure=False)
    return jobs.Lower(jobs.Layers((path,)))


def _provide(task: Requester, image: Image, maps: IdMaps | None, entry: Entry) -> None:
    entry.unmount()
    try:
        entry.lower = _mount(task, entry.files, maps)
        entry.settings = read_image(task, entry.lower).image
        return
    except (protocol.Hangup, TooSlow):
        raise
    except SdockerError as error:
        entry.unmount()
        task.store.peer.progress(f"unpacking {image.name}, as it can't be mounted: {error.message}")
    try:
        entry.lower = _unpack(task, entry.files, image.files)
        entry.settings = read_image(task, entry.lower).image
    except SdockerError as error:
        raise SdockerError(f"can't use the image {image.name}: {error.message}", error.hint) from None


def _copied(lower: jobs.Lower) -> jobs.Lower:
    if lower.files is None:
        return lower
    mounts, users, *servers = map(os.dup, lower.handles)
    return jobs.Lower(files=jobs.MountedFiles(mounts, users, tuple(servers)))


class FileMounts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Key, Entry] = {}

    def _entry(self, key: Key) -> Entry:
        with self._lock:
            if key not in self._entries:
                own = {other: entry for other, entry in self._entries.items() if other.job == key.job}
                if len(own) >= MAX_PER_JOB:
                    self._drop(min(own, key=lambda other: own[other].last_use))
                same = next((entry.files for other, entry in own.items() if other.files == key.files), [])
                self._entries[key] = Entry(files=[*map(os.dup, same)])
            self._entries[key].last_use = time.monotonic()
            return self._entries[key]

    def _drop(self, key: Key) -> None:
        """With the lock held. One that is being mounted stays."""
        entry = self._entries[key]
        if entry.lock.acquire(blocking=False):
            del self._entries[key]
            entry.unmount()
            protocol.close_all(entry.files)
            entry.lock.release()

    @contextlib.contextmanager
    def _locked(self, task: Requester, key: Key) -> Iterator[Entry]:
        while True:
            if (entry := self._entry(key)).lock.acquire(timeout=0.5):
                if self._entries.get(key) is entry:
                    break
                entry.lock.release()
            task.waiting()
        try:
            yield entry
        finally:
            entry.last_use = time.monotonic()
            entry.lock.release()

    @contextlib.contextmanager
    def opened(
        self, task: Requester, image: Image, maps: IdMaps | None, open_files: Callable[[], list[int]]
    ) -> Iterator[tuple[jobs.Lower, Image]]:
        """Yields it with the settings that its files have. With no `maps`, every file is the caller's."""
        allocation, user = task.allocation, task.identity
        step = "" if task.lasting_cgroups() else allocation.step
        key = Key(allocation.job, image.files, (allocation.run, step, user.uid, user.gid, maps))
        with self._locked(task, key) as entry:
            if not entry.is_usable():
                entry.files = entry.files or open_files()
                _provide(task, image, maps, entry)
            assert entry.lower and entry.settings
            lower, settings = _copied(entry.lower), entry.settings
        try:
            yield lower, settings
        finally:
            protocol.close_all([*lower.handles])

    def release(self, directory: str, in_use: Set[tuple[int, str]], runs_here: Callable[[int], bool]) -> None:
        """`in_use` has the job and the files of each container that may still need them."""
        unpacked = workdir.entries(f"{directory}/unpacked")
        for key, entry in self._entries.copy().items():
            is_idle = (key.job, key.files) not in in_use and time.monotonic() > entry.last_use + LINGER_SECONDS
            if is_idle or not runs_here(key.job):
                with self._lock:
                    if self._entries.get(key) is entry and (key.job, key.files) not in in_use:
                        self._drop(key)
        needed = {key.job for key in self._entries.copy()} | {job for job, _ in in_use}
        for path in unpacked:
            if int(os.path.basename(path).partition("-")[0]) not in needed:
                workdir.remove(path)
