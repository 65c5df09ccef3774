"""What a keeper has in its directory.

images/N/    The mount points of an image's files or the files unpacked, and the layer of rootfs/opening.py.
changes/N/   The upper directory of a container, or of all that share a name, and the mount point of its overlay.
logs/ID.N    A container's log.
texts/       Small files that plans name.
"""

import contextlib
import functools
import itertools
import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence

from ..common.errors import SdockerError
from ..common.files import write_file
from ..common.units import parse_size, show_size
from ..images import survey
from ..plan import ids
from ..rootfs import builder, lower
from ..rootfs.lower import Lower
from ..rootfs.namespaces import Namespaces
from ..rootfs.targets import digest
from ..wire import protocol
from ..wire.config import Config
from ..wire.operations import Trace
from ..wire.values import IdMaps, Image

# For the next step. After a longer pause, the time that a mount takes no longer matters.
LINGER_SECONDS = 60
MAX_IDLE_IMAGES = 16


class Files:
    """One upper directory on its image. Containers that share it share one mount of it."""

    def __init__(self, directory: str, image: Image, below: Lower) -> None:
        self.directory = directory
        self.image = image
        self.lower = below
        # The data images that its containers have mounted.
        self.data: frozenset[Lower] = frozenset()
        self.traces: dict[str, Trace] = {}
        # The image's modes at the paths that we have opened to their owner.
        self.modes: dict[str, int] = {}
        # The version of each file that output.py has copied to the user's home.
        self.saved: dict[str, str] = {}
        self.output_lock = threading.Lock()
        # Held while it is mounted or unmounted, and while a container is built on it.
        self.lock = threading.Lock()
        self.pause_lock = threading.Lock()
        # Those for whom it is kept, and those of them who are using its mount.
        self.owners: set[object] = set()
        self.users: set[object] = set()

    def note(self, traces: dict[str, Trace]) -> None:
        for path, trace in traces.items():
            if earlier := self.traces.get(path):
                replaced_ours = trace.original is not None and digest(bytes.fromhex(trace.original)) == earlier.digest
                original = earlier.original if replaced_ours else trace.original
                trace = Trace(trace.digest, original, (*earlier.lines, *trace.lines))
            self.traces[path] = trace


class Storage:
    def __init__(self, directory: str, namespaces: Namespaces, on_death: Callable[[Lower], None]) -> None:
        """`on_death` is called when a process that serves an image has died."""
        self.directory = directory
        self.namespaces = namespaces
        self._on_death = on_death
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._lowers: dict[tuple[str, IdMaps | None], Lower] = {}
        self._files: set[Files] = set()
        self._surveys: dict[str, survey.Survey] = {}
        self._maps: dict[tuple[str, int, int], IdMaps] = {}

    def file_with(self, text: str) -> str:
        content = os.fsencode(text)
        path = f"{self.directory}/texts/{digest(content)[:32]}"
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_file(path, content, 0o644)
        return path

    def remove(self, path: str) -> None:
        with contextlib.suppress(OSError, RecursionError):
            # overlayfs gives its own directories no rights at all.
            for work in (name for name in os.listdir(path) if name.startswith("work-")):
                for inner in ("work", "work/incompat", "work/incompat/volatile"):
                    os.chmod(f"{path}/{work}/{inner}", 0o700)
            shutil.rmtree(path)
        # A container can close a directory to its owner, give it to an id of the range, or nest it too deep.
        if os.path.lexists(path):
            self.namespaces.run_as_root(["rm", "-rf", "--one-file-system", "--", path], "/")

    def unmount_all(self) -> None:
        for each in self._lowers.values():
            each.unmount()

    def empty(self) -> None:
        """Unmounts the images, and removes everything in the directory."""
        self.unmount_all()
        for name in os.listdir(self.directory):
            path = f"{self.directory}/{name}"
            if os.path.isdir(path) and not os.path.islink(path):
                self.remove(path)
            else:
                os.unlink(path)

    def free_space(self) -> int:
        status = os.statvfs(self.directory)
        return status.f_bavail * status.f_frsize

    def size(self) -> int:
        status = os.statvfs(self.directory)
        return status.f_blocks * status.f_frsize

    def require_space(self, config: Config) -> None:
        """What containers write on a site's disk escapes quotas."""
        floor = parse_size(config.images.min_free_space, "images.min_free_space") // 2
        if (free := self.free_space()) < floor:
            where = f"{self.directory} on {os.uname().nodename}"
            raise SdockerError(
                f"{where} has {show_size(free)} free; the site keeps {show_size(floor)}",
                "use another node, and tell the admins",
            )

    def _survey(self, image: Image, parts: Sequence[int], needs_ids: bool = False) -> survey.Survey:
        if image.files not in self._surveys or (needs_ids and self._surveys[image.files].lacks_ids):
            self._surveys[image.files] = survey.of_image(parts, needs_ids)
        return self._surveys[image.files]

    def maps(self, image: Image, parts: Sequence[int], uid: int, gid: int) -> IdMaps:
        """Returns the maps in which the user has these ids. They have the range only if that can hold the image's."""
        key = image.files, uid, gid
        if key not in self._maps:
            maps = self.namespaces.maps(uid, gid)
            user = self.namespaces.user
            if maps.has_range:
                used = self._survey(image, parts, needs_ids=True)
                maps = ids.with_strays(maps, used.uids, used.gids, user) or ids.maps(uid, gid, user)
            self._maps[key] = maps
        return self._maps[key]

    def lower(
        self, image: Image, parts: Sequence[int], maps: IdMaps | None, found: survey.Survey | None = None
    ) -> Lower:
        """Returns the image with its own owners if `maps` has a range, and otherwise with every file as the user's."""
        key = image.files, maps if maps and maps.has_range else None
        found = found or self._survey(image, parts)
        with self._lock:
            if key not in self._lowers:
                directory = f"{self.directory}/images/{next(self._numbers)}"
                self._lowers[key] = Lower(self.namespaces, directory, image, parts, found, key[1], self._on_death)
            self._lowers[key].last_use = time.monotonic()
            return self._lowers[key]

    def new_files(self, image: Image, below: Lower) -> Files:
        files = Files(f"{self.directory}/changes/{next(self._numbers)}", image, below)
        os.makedirs(f"{files.directory}/upper")
        os.chmod(f"{files.directory}/upper", 0o755)
        with self._lock:
            self._files.add(files)
        return files

    def use(self, files: Files, user: object, below: Lower, progress: Callable[[str], None]) -> None:
        """With the files' lock held. If nobody is using them, they get `below` for their view of the image."""
        if not files.users and below is not files.lower:
            if files.lower.view and not below.view:
                # The whiteouts are character devices, which belong to whoever mounted the overlay.
                argv = ["find", ".", "!", "-uid", "0", "!", "-type", "c"]
                argv += ["-execdir", "chown", "--no-dereference", "+0:+0", "{}", "+"]
                self.namespaces.run_as_root(argv, f"{files.directory}/upper")
            files.lower = below
        files.users.add(user)
        lower.provide(files.lower, progress)
        files.modes |= files.lower.modes

    def root(self, files: Files) -> int:
        """With the files' lock held, by one who uses them. Returns their root, with none of a container's mounts."""
        work = functools.partial(builder.bare_root, files.lower.stack(), files.directory)
        return self.namespaces.in_worker(work).fds[0]

    def stop_using(self, files: Files, user: object) -> None:
        with files.lock:
            files.users.discard(user)
            files.lower.last_use = time.monotonic()
            if not files.users:
                # Removing a mount point unmounts it in every other namespace.
                with contextlib.suppress(FileNotFoundError):
                    os.rmdir(f"{files.directory}/root")

    def disown(self, files: Files, owner: object) -> None:
        with self._lock:
            files.owners.discard(owner)
            is_last = not files.owners and files in self._files
            if is_last:
                self._files.remove(files)
        if is_last:
            self.remove(files.directory)

    def unmount_idle_images(self) -> None:
        """Each one's servers count against the job's memory."""
        with self._lock:
            in_use = {each for files in self._files if files.users for each in (files.lower, *files.data)}
            idle = [each for each in self._lowers.values() if each.is_mounted() and each not in in_use]
        idle.sort(key=lambda each: -each.last_use)
        for rank, each in enumerate(idle):
            # One that was asked for a moment ago is about to be used.
            each.unmount_if_idle(LINGER_SECONDS if rank < MAX_IDLE_IMAGES else 2)
        self._close_unused_images()

    def _close_unused_images(self) -> None:
        """While its files are open or unpacked, an image takes space even if it has been removed."""
        with self._lock:
            needed = {each for files in self._files for each in (files.lower, *files.data)}
            long_ago = time.monotonic() - 5 * LINGER_SECONDS
            unused = [key for key, each in self._lowers.items() if each not in needed and each.last_use < long_ago]
            closed = [self._lowers.pop(key) for key in unused]
        for each in closed:
            each.unmount()
            protocol.close_all(each.parts)
            self.remove(each.directory)
