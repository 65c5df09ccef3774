"""What the planner needs to know for one task, of which the keeper has to ask the task for some."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..common.frozen import replace
from ..devices import cdi, inventory, observe, published
from ..plan import accounts
from ..rootfs import lower
from ..rootfs.lower import Lower
from ..wire import config, protocol, sdockerd
from ..wire.driver import Inventory
from ..wire.run import RunRequest, TaskView
from ..wire.values import Account, IdMaps, Image
from .connection import Connection
from .storage import Storage

# Ranks that arrive within this time share one look-up of their image.
RANKS_SECONDS = 2
FIRST_LOOK_SECONDS = 1


class Found(NamedTuple):
    image: Image
    # It has the descriptors of the image's parts.
    lower: Lower
    until: float


class Memory:
    """What one task has found out, and others can use."""

    def __init__(self) -> None:
        # By the devices that the task could open.
        self.inventories: dict[tuple[str, ...], Inventory] = {}
        self.asking_nvml = threading.Lock()
        # These two are by launch.
        self._images: dict[object, Found] = {}
        self._looking: dict[object, threading.Event] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def first_look(self, launch: object) -> Iterator[None]:
        """Has later ranks wait for the first, though not long: if that pulls, they should show its progress too."""
        done = threading.Event()
        first = self._looking.setdefault(launch, done)
        if first is not done:
            first.wait(FIRST_LOOK_SECONDS)
        try:
            yield
        finally:
            if first is done:
                del self._looking[launch]
                done.set()

    def image_of(self, launch: object) -> Found | None:
        with self._lock:
            self._images = {key: each for key, each in self._images.items() if each.until > time.monotonic()}
            return self._images.get(launch)

    def note(self, launch: object, image: Image, below: Lower) -> None:
        with self._lock:
            self._images[launch] = Found(image, below, time.monotonic() + RANKS_SECONDS)


class TaskFacts:
    def __init__(
        self, connection: Connection, storage: Storage, memory: Memory, progress: Callable[[str], None]
    ) -> None:
        self.specs = cdi.Specs(cdi.DIRECTORIES)
        self.sees_all_gpus = False
        self.task = TaskView()
        self._connection = connection
        self._storage = storage
        self._memory = memory
        self._progress = progress
        self._inventory: Inventory | None = None
        self._parts: Sequence[int] = ()

    def inventory(self) -> Inventory:
        if self._inventory is None:
            with contextlib.suppress(sdockerd.Down):
                self._inventory = published.of_site()
            self.sees_all_gpus = self._inventory is not None
        if self._inventory is None:
            self._inventory = self._tasks_inventory()
        return self._inventory

    def _tasks_inventory(self) -> Inventory:
        """NVML shows only what a process may open. If the task's filter is not ours, it has to ask for itself."""
        known = self._memory.inventories
        devices = self.task.usable_devices
        # Only one rank has us ask. If NVML hangs, the others must not each wait for it in turn.
        is_first = not self._memory.asking_nvml.locked()
        with self._memory.asking_nvml:
            if is_first and devices not in known and devices == observe.task({}).usable_devices:
                known[devices] = inventory.query(config.read().gpus.nvml_timeout_seconds)
        if devices not in known:
            known[devices] = self._connection.inventory()
        return known[devices]

    def usable(self, paths: Sequence[str]) -> Sequence[str]:
        return self._connection.usable(paths)

    def file_with(self, text: str) -> str:
        return self._storage.file_with(text)

    def use_parts(self, parts: Sequence[int]) -> None:
        """For a plan whose image is that of an earlier container."""
        self._parts = parts

    def lower(self, image: Image, maps: IdMaps | None) -> Lower:
        return self._storage.lower(image, self._parts, maps)

    def _mounted(self, image: Image, maps: IdMaps | None = None) -> Lower:
        lower.provide(below := self.lower(image, maps), self._progress)
        return below

    def _ask_for_image(self, request: RunRequest) -> Image:
        image, fds = self._connection.image(request)
        self._connection.cleanup.callback(protocol.close_all, fds)
        self._parts = fds
        if not request.is_squashfs:
            return image
        # Its settings are in its files. They are read through the view that the container will have, if that is known.
        maps = self.maps(accounts.ROOT, image) if request.user in accounts.ROOT_NAMES else None
        return replace(self._mounted(image, maps).facts().image, name=image.name, id=image.id, parts=image.parts)

    def image(self, request: RunRequest) -> Image:
        if not request.task.launch or request.dry_run or request.pull == "always":
            return self._ask_for_image(request)
        key = (self._connection.place.step, request.task.launch, request.image)
        with self._memory.first_look(key):
            if known := self._memory.image_of(key):
                self._parts = known.lower.parts
                return known.image
            image = self._ask_for_image(request)
            self._memory.note(key, image, self.lower(image, None))
        return image

    def account(self, image: Image, user: str) -> Account:
        if user in accounts.ROOT_NAMES or not image.parts:
            return accounts.ROOT
        return self._mounted(image).facts(user).account or accounts.ROOT

    def maps(self, account: Account, image: Image) -> IdMaps:
        return self._storage.maps(image, self._parts, account.uid, account.gid)
