"""An image as the lower part of overlays. Its files are mounted once for all of a keeper's ranks and steps."""

import contextlib
import functools
import os
import signal
import stat
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..common import forks, kernel, syscalls
from ..common.errors import SdockerError
from ..common.forks import Answer, doing
from ..common.units import is_within
from ..images.attributes import MOUNTING_USER
from ..images.survey import Survey
from ..plan.model import is_in_place
from ..wire import protocol, schema
from ..wire.values import IdMaps, Image
from . import fitting, opening, squashfuse
from .fitting import ImageFacts
from .namespaces import Namespaces
from .shims import Shim

OVERLAY_HINT = "its directory must be on a local disk, such as ext4 or XFS; `sdocker doctor` checks that"


class Stack(NamedTuple):
    """What an overlay needs to know of an image that is ready."""

    directory: str
    layers: Sequence[str]
    has_opened_layer: bool
    # Whether its one layer is a directory of the user's that takes a container's changes, with no overlay.
    is_in_place: bool = False


def mount_overlay(target: str, lower: Stack, changes: str = "") -> None:
    """Must be called on the stage. Without a directory for changes, the overlay is the image as it is."""
    # By short names, as the options have a limit, and can't hold every character that a path can.
    os.chdir(lower.directory)
    layers = ["opened", *lower.layers] if changes and lower.has_opened_layer else lower.layers
    options = f"lowerdir={':'.join(layers)},userxattr"
    if changes:
        # These files don't outlast the job, so no fsync and no unmount needs to wait for the disk.
        work = os.path.relpath(f"{changes}/work-{os.urandom(6).hex()}")
        os.mkdir(work)
        options += f",upperdir={os.path.relpath(changes)}/upper,workdir={work},index=off,volatile"
    with doing("mount the container's files", OVERLAY_HINT):
        syscalls.mount_overlay(target, options)


def _own_maps(namespaces: Namespaces) -> IdMaps:
    """FUSE reads no page for a process whose group it can't map, and `--user NAME:GROUP` may take any of these."""
    # With a range, root has an id there too. The kernel needs that to read the capabilities in others' files.
    maps = namespaces.maps(MOUNTING_USER, MOUNTING_USER)
    others = sorted(namespaces.groups - {outside for _, outside, _ in maps.groups})
    first_free = max(inside + count for inside, _, count in maps.groups)
    return IdMaps(maps.users, (*maps.groups, *((inside, gid, 1) for inside, gid in enumerate(others, first_free))))


def prepare(namespaces: Namespaces) -> None:
    """Makes the namespaces that the first mount will need. That one reports any failure."""
    with contextlib.suppress(SdockerError, OSError):
        namespaces.stage  # noqa: B018
        namespaces.inner(_own_maps(namespaces))


def _attach(directory: str, trees: Sequence[int]) -> Answer:
    for index, tree in enumerate(trees):
        os.mkdir(path := f"{directory}/{index}")
        syscalls.attach(tree, os.open(path, os.O_PATH))
        # Until its server has been asked, a FUSE mount's top has no owner and no mode.
        with doing("read its files", "is the file whole? Copy or make it again"):
            os.stat(path)
    return Answer()


def _attach_directory(directory: str, fd: int) -> Answer:
    """The descriptor is from the task's mounts, of which the stage can't use any. So it is found again by its path."""
    with doing("use it as it is"):
        found = os.open(os.readlink(f"/proc/thread-self/fd/{fd}"), os.O_PATH)
        if not os.path.sameopenfile(found, fd):
            raise OSError(0, "only this step can see it")
        return _attach(directory, [syscalls.clone_tree(found, recursive=False)])


def _change_root(lower: Stack) -> None:
    syscalls.unshare(syscalls.MOUNT_NAMESPACE)
    mount_overlay(lower.directory, lower)
    forks.forbid_imports()
    os.chroot(lower.directory)


def tree_in(lower: Stack, path: str) -> int:
    """Returns a path of the image as a mount that is attached nowhere. Must be called on the stage, and leaves it."""
    # Only an overlay lets other ids than the user's read a FUSE mount.
    syscalls.unshare(syscalls.MOUNT_NAMESPACE)
    mount_overlay(lower.directory, lower)
    real = os.path.realpath(f"{lower.directory}/{path}")
    if not is_within(real, os.path.realpath(lower.directory)):
        raise OSError(0, "it leads out of the image")
    return syscalls.clone_tree(os.open(real, os.O_PATH))


def _read_facts(lower: Stack, user: str) -> Answer:
    _change_root(lower)
    return Answer(fitting.read_facts(user))


class Lower:
    """`parts` are descriptors of squashfs files, the top one first, or of a directory.

    With no `view`, every file is the user's.
    """

    def __init__(
        self,
        namespaces: Namespaces,
        directory: str,
        image: Image,
        parts: Sequence[int],
        survey: Survey,
        view: IdMaps | None,
        on_death: Callable[["Lower"], None],
    ) -> None:
        self.directory = directory
        self.name = image.name
        self.is_in_place = is_in_place(image)
        self._is_directory = len(parts) == 1 and stat.S_ISDIR(os.fstat(parts[0]).st_mode)
        self._offset = survey.offset
        self.parts = [*map(os.dup, parts)]
        self.view = view
        # The modes that the image has at the paths of the layer "opened".
        self.modes: dict[str, int] = {}
        # Those that are still to be looked at. With a view, modes and owners are the image's.
        self._closed = [] if view else survey.closed
        # The names of its layers in its directory, once it can be used.
        self.layers: list[str] = []
        self.last_use = time.monotonic()
        self.lock = threading.Lock()
        self._namespaces = namespaces
        self._on_death = on_death
        # The thread that waits for each server, by the server's pid.
        self._servers: dict[int, threading.Thread] = {}
        # Those of the latest mount, also if they have ended.
        self._server_pids: list[int] = []
        self._facts: dict[str, ImageFacts] = {}
        # An overlay needs two layers, and an image may have none.
        os.makedirs(f"{directory}/empty")

    def is_mounted(self) -> bool:
        return bool(self._servers)

    def has_lost_server(self) -> bool:
        """A process that ends loses its command line first, before its readers fail and before we can wait for it."""
        try:
            return not all(kernel.read(f"/proc/{pid}/cmdline") for pid in self._server_pids)
        except OSError:
            return True

    def stack(self) -> Stack:
        return Stack(self.directory, self.layers, bool(self.modes), self.is_in_place)

    def _watch(self, server: int) -> None:
        os.waitpid(server, 0)
        if self._servers.pop(server, None) and self.layers:
            self.layers = []
            self._on_death(self)

    def _use_directory(self, waiting: Callable[[], None]) -> None:
        # An overlay can't change another user's files, as the namespace has no id for their owner.
        if os.fstat(self.parts[0]).st_uid != os.getuid():
            raise SdockerError("it belongs to another user")
        work = functools.partial(_attach_directory, self.directory, self.parts[0])
        self._namespaces.in_worker(work, self.parts[0], waiting=waiting)
        self.layers = ["0", "empty"]

    def mount(self, waiting: Callable[[], None]) -> None:
        self.unmount()
        if self._is_directory:
            self._use_directory(waiting)
            return
        users = self._namespaces.inner(self.view or _own_maps(self._namespaces))
        with contextlib.ExitStack() as stack, doing("use FUSE"):
            argv = squashfuse.shim_words(self.parts, self._offset, bool(self.view), f"{self.directory}/empty")
            # A server ends when the last overlay on its mount has gone.
            servers = []
            for file in self.parts:
                servers.append(server := stack.enter_context(Shim(argv, users, os.environ)))
                watcher = threading.Thread(target=self._watch, args=(server.pid,), daemon=True)
                self._servers[server.pid] = watcher
                watcher.start()
                server.order(fd=file)
            trees: list[int] = []
            stack.callback(protocol.close_all, trees)
            for server in servers:
                trees.append(server.answer())
            self._namespaces.in_worker(functools.partial(_attach, self.directory, trees), *trees, waiting=waiting)
        self._server_pids = [server.pid for server in servers]
        self.layers = [*map(str, range(len(self.parts))), "empty"]

    def unpack(self, waiting: Callable[[], None]) -> None:
        # Only a node without FUSE pays for loading this.
        from ..images import squashfs

        def extract() -> Answer:
            os.makedirs(path := f"{self.directory}/unpacked", exist_ok=True)
            squashfs.unpack([squashfs.source(f"/proc/self/fd/{file}", [file]) for file in reversed(self.parts)], path)
            return Answer()

        forks.call(extract, *self.parts, waiting=waiting, seconds=None)
        self.layers = ["unpacked", "empty"]

    def open_to_owner(self) -> None:
        def fill() -> Answer:
            os.makedirs(path := f"{self.directory}/opened", exist_ok=True)
            layer = os.open(path, os.O_PATH)
            _change_root(self.stack())
            os.fchdir(layer)
            with doing(f"open the closed files of {self.name}", "is the node's disk full?"):
                return Answer(opening.fill(self._closed))

        if self._closed:
            self.modes = self._namespaces.on_stage(fill).result
            self._closed = []

    def root(self) -> int:
        """Returns a descriptor of the image's own files."""

        def clone() -> Answer:
            syscalls.unshare(syscalls.MOUNT_NAMESPACE)
            if self.parts:
                mount_overlay(f"{self.directory}/original", self.stack())
            return Answer(fds=[syscalls.clone_tree(os.open(f"{self.directory}/original", os.O_PATH))])

        os.makedirs(f"{self.directory}/original", exist_ok=True)
        return self._namespaces.on_stage(clone).fds[0]

    def facts(self, user: str = "") -> ImageFacts:
        """Reads the settings that enroot or Apptainer keeps in an image's files, and the account that --user names."""
        if user not in self._facts or self._is_directory:
            answer = self._namespaces.in_worker(functools.partial(_read_facts, self.stack(), user))
            self._facts[user] = schema.load(ImageFacts, answer.result)
        return self._facts[user]

    def unmount(self) -> None:
        """Ends its servers, and waits for them."""
        self.layers = []
        self._server_pids = []
        servers, self._servers = self._servers, {}
        for server, watcher in servers.items():
            with contextlib.suppress(ProcessLookupError):
                os.kill(server, signal.SIGKILL)
            watcher.join(1)
        for index in range(len(self.parts)):
            with contextlib.suppress(OSError):
                os.rmdir(f"{self.directory}/{index}")

    def unmount_if_idle(self, seconds: float) -> None:
        with self.lock:
            if time.monotonic() > self.last_use + seconds:
                self.unmount()


def provide(lower: Lower, progress: Callable[[str], None]) -> None:
    """Mounts it unless it is ready, or unpacks it where it can't be mounted. `progress` raises if the task has gone."""
    while not lower.lock.acquire(timeout=0.5):
        progress("")
    try:
        lower.last_use = time.monotonic()
        if not lower.layers:
            _mount_or_unpack(lower, progress)
        lower.open_to_owner()
    finally:
        lower.lock.release()


def _mount_or_unpack(lower: Lower, progress: Callable[[str], None]) -> None:
    try:
        lower.mount(lambda: progress(""))
        return
    except (forks.TooSlow, protocol.Hangup):
        lower.unmount()
        raise
    except SdockerError as error:
        lower.unmount()
        if lower.is_in_place:
            raise SdockerError(f"can't write into {lower.name}: {error.message}", "use a copy of your own") from None
        progress(f"unpacking {lower.name}, as it can't be mounted: {error.message}")
    try:
        lower.unpack(lambda: progress(""))
    except protocol.Hangup:
        raise
    except SdockerError as error:
        raise SdockerError(f"can't use the image {lower.name}: {error.message}", error.hint) from None
