"""The images that sdocker brought to the node: who holds them, and their eviction."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import SdockerError
from ..common.files import write_file
from ..common.units import parse_size
from ..plan.references import PRIVATE
from ..runtime import containers, images
from ..runtime.api import Engine
from ..wire import files, schema
from ..wire.config import Config
from ..wire.values import Image
from . import holds
from .space import free_bytes

log = logging.getLogger(__name__)


class ImageCache:
    """A file for each image that sdocker brought, with the public names that it gave it. Its time is the last use.

    With no directory, as in direct mode, nothing is noted or evicted.
    """

    def __init__(self, directory: str = "", in_use: Callable[[], set[str]] = set) -> None:
        """`in_use` gives the IDs of the images that containers lie on, which Docker doesn't know."""
        self._directory, self.in_use = directory, in_use
        self._lock = threading.Condition()
        self._evicting = threading.Lock()
        # The uids that hold each image, and those of them that the log has named.
        self._held: dict[str, list[int]] = {}
        self._told: set[tuple[str, int]] = set()
        self._going = ""
        self.evictions = 0
        # The containers that are there only to be read, which the reaper must leave alone.
        self.readers: set[str] = set()
        self.load_queues: dict[int, threading.Semaphore] = {}
        # For each launch whose ranks are arriving: until when its image is shared, and `evictions` at that look-up.
        self.launches: dict[object, tuple[float, Image, int]] = {}
        # At first, those of the sdockerd before us.
        self._has_broken_pulls = True
        if directory:
            os.makedirs(directory, 0o700, exist_ok=True)

    def _path(self, image_id: str) -> str:
        return f"{self._directory}/{image_id.rpartition(':')[2]}"

    def names(self, image_id: str) -> list[str] | None:
        """None for an image that sdocker did not bring."""
        with contextlib.suppress(OSError, files.Unreadable), open(self._path(image_id), "rb") as file:
            return list(files.read(files.ImageRecord, file.read()).names)
        return None

    def note(self, image_id: str, *names: str) -> None:
        if self._directory:
            with self._lock:
                record = files.ImageRecord(tuple(sorted({*names, *(self.names(image_id) or ())})))
                write_file(self._path(image_id), schema.encode(record), 0o600)

    @contextlib.contextmanager
    def holding(self, image_id: str, uid: int) -> Iterator[None]:
        """Counts as a use, and keeps the image until it is saved, or a container's record names it.

        If it is too late for that, `evictions` has grown since the image was last seen.
        """
        with self._lock:
            self._lock.wait_for(lambda: self._going != image_id)
            self._held.setdefault(image_id, []).append(uid)
        try:
            yield
        finally:
            with self._lock:
                self._held[image_id].remove(uid)
                if uid not in self._held[image_id]:
                    self._told.discard((image_id, uid))
                if not self._held[image_id]:
                    del self._held[image_id]
                with contextlib.suppress(OSError):
                    os.utime(self._path(image_id) if self._directory else "")

    @contextlib.contextmanager
    def pulling(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with self._evicting:
                self._has_broken_pulls = True
            raise

    def _by_last_use(self) -> list[str]:
        with self._lock:
            found = [entry for entry in os.scandir(self._directory) if not entry.name.startswith(".")]
            return [f"sha256:{entry.name}" for entry in sorted(found, key=lambda entry: entry.stat().st_mtime_ns)]

    def _remove_unless_held(self, engine: Engine, image_id: str, names: Sequence[str]) -> bool:
        with self._lock:
            if image_id in self.in_use():
                return False
            if holders := self._held.get(image_id):
                # A stalled save holds it for good, and no Docker command shows whose that is.
                for uid in holders:
                    if (image_id, uid) not in self._told:
                        self._told.add((image_id, uid))
                        log.info("can't evict the image %s while uid %d uses it", ", ".join(names), uid)
                return False
            self._going = image_id
        try:
            for name in names:
                images.remove(engine, name)
            holds.release(engine, image_id)
        finally:
            with self._lock:
                self._going, self.evictions = "", self.evictions + 1
                self._lock.notify_all()
        log.info("evicted the image %s", ", ".join(names))
        return True

    def _evict(self, engine: Engine, image_id: str) -> None:
        if stored := images.find(engine, image_id):
            ours = self.names(image_id)
            # Any other name is an admin's.
            if ours is None or any(tag not in ours and not tag.startswith(f"{PRIVATE}/") for tag in stored.tags):
                return
            # It stays while another image is built on it, or if it has a digest of another repository.
            if not self._remove_unless_held(engine, image_id, stored.tags or [image_id]) or images.find(
                engine, image_id
            ):
                return
        with self._lock:
            os.unlink(self._path(image_id))

    def make_room(self, engine: Engine, config: Config, coming: int = 0) -> None:
        wanted = parse_size(config.images.evict_below, "images.evict_below")
        floor = parse_size(config.images.min_free_space, "images.min_free_space")
        if not self._directory or free_bytes(engine) - coming >= max(wanted, floor):
            return
        with self._evicting:
            if self._has_broken_pulls:
                self._has_broken_pulls = not images.drop_broken_pulls(engine)
            if not wanted:
                return
            in_use = containers.images_in_use(engine) | self.in_use()
            for image_id in self._by_last_use():
                if free_bytes(engine) - coming >= wanted:
                    return
                if image_id not in in_use:
                    with contextlib.suppress(SdockerError):
                        self._evict(engine, image_id)
