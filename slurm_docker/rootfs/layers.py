"""The images in the node's Docker as lower parts of overlays: their layers, who seems to own those, and their holds."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Set

from ..common.errors import SdockerError
from ..images import copies, holds
from ..plan import ids
from ..runtime import images
from ..runtime.api import Engine
from ..wire.helpers import Layers, MakeOwnerLayer, TryIdMapping
from ..wire.values import IdMaps, Image
from . import workdir
from .helpers import SYSTEM_PATH
from .requester import Requester

# Taking a hold costs Docker more than a container's start, so it outlasts the gaps between a user's jobs.
LINGER_SECONDS = 600
NOBODY = 65534


def _made(task: Requester, image: Image, name: str, note: str, make: Callable[[str], object]) -> str:
    """The path of something that is made of an image once for the node."""
    store = task.store
    path = f"{workdir.of(store.config, store.engine)}/images/{image.files.rpartition(':')[2]}/{name}"
    if not os.path.exists(path):
        store.peer.progress(note)
        store.state.once(path, lambda: workdir.make_once(path, make), task.waiting, share_failure=False)
    return path


def as_file(task: Requester, image: Image) -> str:
    """For an image whose layers can't be used as they are. The converter runs as nobody."""

    def convert(path: str) -> None:
        with open(path, "wb") as file, copies.files_of(task.store, image.files, task.allocation.job) as archive:
            os.fchown(file.fileno(), NOBODY, NOBODY)
            os.fchmod(file.fileno(), 0o644)
            argv = ["tar2sqfs", "--quiet", "--force", "--no-xattr", "--compressor=zstd", "--comp-extra=level=1"]
            with subprocess.Popen(
                [*argv, f"/proc/self/fd/{file.fileno()}"],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[file.fileno()],
                env={"PATH": SYSTEM_PATH},
                cwd="/",
                user=NOBODY,
                group=NOBODY,
                extra_groups=(),
            ) as converter:
                assert converter.stdin
                with contextlib.suppress(BrokenPipeError), converter.stdin:
                    converter.stdin.writelines(copies.watched(task.store, archive))
            os.fchown(file.fileno(), 0, 0)
        if converter.returncode:
            raise SdockerError(f"tar2sqfs can't convert {image.name}", "is Docker's disk full? Tell the admins")

    try:
        return _made(task, image, "files.sqsh", f"converting {image.name}, once for this node", convert)
    except FileNotFoundError:
        raise SdockerError(
            f"this node needs tar2sqfs for {image.name}", "ask the admins for squashfs-tools-ng"
        ) from None


class DockerLayers:
    def __init__(self) -> None:
        # None for an image whose layers are hidden.
        self._held: dict[str, holds.Held | None] = {}
        self._last_use: dict[str, float] = {}
        self._can_map_ids: bool | None = None

    def directories(self, engine: Engine, image: Image) -> tuple[str, ...] | None:
        """The top one first. None if Docker's store hides them."""
        self._last_use[image.files] = time.monotonic()
        held = self._held.get(image.files)
        return held.layers if held and held.is_intact() else holds.layers(engine, image.files)

    def _maps_ids(self, task: Requester, directories: tuple[str, ...]) -> bool:
        if self._can_map_ids is None and directories:
            self._can_map_ids = bool(task.helpers.call(TryIdMapping(directories[0]), (), task.waiting).result)
        return bool(self._can_map_ids)

    def view(self, task: Requester, image: Image, maps: IdMaps | None) -> Layers | None:
        """With the image's owners as `maps` has them, or with every file as the caller's. None if that can't be had."""
        directories, user = self.directories(task.store.engine, image), task.identity
        if not directories:
            return None if directories is None else Layers(())
        maps_ids = self._maps_ids(task, directories)
        if maps:
            return Layers(directories, maps) if maps_ids else None

        def make(path: str) -> None:
            job = MakeOwnerLayer(Layers(directories), path, None if maps_ids else (user.uid, user.gid))
            task.helpers.call(job, (), task.waiting, seconds=None)

        top = f"{_made(task, image, 'owner' if maps_ids else f'owner-{user.uid}-{user.gid}', '', make)}/upper"
        status = os.stat(top)
        return Layers((top, *directories), ids.swapped(status.st_uid, status.st_gid, user) if maps_ids else None)

    def hold(self, engine: Engine, in_use: Set[str], shim: str) -> None:
        failure = None
        for image_id in in_use:
            self._last_use[image_id] = time.monotonic()
            held = self._held.get(image_id)
            if image_id not in self._held or (held and not held.is_intact()):
                try:
                    self._held[image_id] = holds.take(engine, image_id, shim)
                except SdockerError as error:
                    # One that has gone must not leave the others unheld.
                    failure = error
        if failure:
            raise failure

    def holds_any(self) -> bool:
        return bool(self._last_use)

    def release(self, engine: Engine, directory: str, in_use: Callable[[], Set[str]], lingers: bool) -> None:
        """Lets go of the images that have long been unused or have been removed, and of what was made of the latter."""
        made = {f"sha256:{os.path.basename(path)}": path for path in workdir.entries(f"{directory}/images")}
        taken = holds.taken(engine)
        for image_id in {*taken, *made, *self._last_use.copy()}:
            is_gone = images.find(engine, image_id) is None
            unused = time.monotonic() - self._last_use.setdefault(image_id, time.monotonic() * (image_id in taken))
            if image_id in in_use() or not (is_gone or unused > LINGER_SECONDS * lingers):
                continue
            self._held.pop(image_id, None)
            self._last_use.pop(image_id, None)
            if image_id in taken:
                holds.release(engine, image_id)
            if is_gone and image_id in made:
                workdir.remove(made[image_id])
