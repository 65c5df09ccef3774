"""The volumes of a job's containers. A named one is in the user's store, and any other in the keeper's directory.

Every start comes this way, so what only a volume needs is imported where it is used.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..common import forks
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import clean_path, is_within
from ..plan.model import Plan
from ..plan.mounts import is_reserved
from ..wire.run import MAX_REPEATS, RunRequest
from ..wire.values import Mount
from .storage import Storage

if TYPE_CHECKING:
    from .container import Container
    from .job import Job

# Compose gives this label to a project's containers, and to the volumes that it makes for them.
PROJECT = "com.docker.compose.project"


def _anonymous(storage: Storage, mount: Mount) -> Mount:
    from ..images import volumes

    name = mount.volume or os.urandom(32).hex()
    return replace(mount, kind="volume", volume=name, source=f"{storage.directory}/volumes/{name}/{volumes.DATA}")


def _shared_by(job: "Job", text: str, taken: set[str]) -> list[Mount]:
    """Returns the mounts that --volumes-from asks for, apart from those whose targets are taken."""
    name, _, mode = text.partition(":")
    if mode not in ("", "ro", "rw"):
        raise SdockerError(f"--volumes-from {text}: {mode!r} is no mode", "write NAME, NAME:ro or NAME:rw")
    plan = job.find(name).plan
    mounts = [each for each in plan.mounts if each.origin == "user" and each.kind in ("bind", "volume")]
    private = [each.target for each in plan.mounts if each.origin == "user" and each.kind == "scratch"]
    covered = [*taken, *(each.target for each in plan.mounts if each.kind in ("bind", "volume", "tmpfs"))]
    for path in (*private, *map(clean_path, plan.image.volumes)):
        if not is_within(path, *covered):
            hint = f"start {name} with a volume there: -v NAME:{path}"
            raise SdockerError(f"--volumes-from {name}: its {path} is among its own files, and can't be shared", hint)
    wanted = (each for each in mounts if each.target not in taken)
    return [replace(each, read_only=each.read_only or mode == "ro", fills=False) for each in wanted]


def resolved(job: "Job", request: RunRequest) -> RunRequest:
    """Returns the request with other containers' volumes, and with a new one for each mount that has only a target.

    Such a mount stays among the container's own files if ranks are to share that container, or if it is kept.
    """
    mounts = [*request.mounts]
    for index, mount in enumerate(mounts):
        is_new = (mount.kind, mount.origin) == ("scratch", "user") and not request.task.launch and not request.kept
        # Compose hands a container's to its successor by their names.
        if is_new or (mount.volume and os.path.isdir(f"{job.storage.directory}/volumes/{mount.volume}")):
            mounts[index] = _anonymous(job.storage, mount)
    for text in reversed(request.volumes_from):
        mounts += _shared_by(job, text, {clean_path(each.target) for each in mounts if each.origin == "user"})
    return replace(request, mounts=tuple(mounts), volumes_from=())


def uncovered(plan: Plan) -> list[str]:
    """Returns the paths of the image's VOLUMEs that no mount covers."""
    covered = [mount.target for mount in plan.mounts if mount.kind != "directory"]
    paths = sorted({*map(clean_path, plan.image.volumes)})
    return [path for path in paths if not is_reserved(path) and not is_within(path, *covered)][:MAX_REPEATS]


def of_image(storage: Storage, request: RunRequest, plan: Plan) -> tuple[Mount, ...]:
    """Returns a new volume for each VOLUME of a sandbox's image that no mount covers, as Docker makes them."""
    if not plan.is_sandbox or request.reuse != "never" or request.task.launch or request.kept:
        return ()
    return tuple(_anonymous(storage, Mount("scratch", path)) for path in uncovered(plan))


def _directories(container: "Container") -> set[str]:
    return {os.path.dirname(mount.source) for mount in container.plan.mounts if mount.kind == "volume"}


def _is_projects_own(container: "Container", directory: str) -> bool:
    """Whether Compose has made both it and the volume, for one project, and it may write there."""
    from ..images import volumes

    project = container.first.request.metadata.labels.get(PROJECT)
    writable = [mount.source for mount in container.plan.mounts if not mount.read_only]
    if not project or f"{directory}/{volumes.DATA}" not in writable:
        return False
    return volumes.labels(directory).get(PROJECT) == project


def _pin(container: "Container", directory: str) -> str:
    """Two jobs that run one Compose file get the same names, and so would have two databases on the same files."""
    from ..images import lasting
    from . import sole_use

    if not _is_projects_own(container, directory):
        return lasting.pin(directory, container.id, os.uname().nodename)
    try:
        return sole_use.pin(directory, container.id, container.plan.allocation.run, is_shared_in_keeper=True)
    except sole_use.Taken as taken:
        raise lasting.InUse(
            f"the volume {os.path.basename(directory)} is in use by {taken.by}, which runs the same Compose project",
            "give each job a project of its own, with `-p job$SLURM_JOB_ID`; to share a volume, make it `external`",
        ) from None


def take(storage: Storage, container: "Container", waiting: Callable[[], None]) -> None:
    """With the lock of its files held, by one who uses them. Makes and fills its volumes, and pins them."""
    if not _directories(container):
        return
    from ..images import volumes
    from ..rootfs.volumes import fill, needs_filling

    def work(root: int, mount: Mount) -> forks.Answer:
        storage.namespaces.enter_stage()
        return fill(root, os.path.dirname(mount.source), mount.target)

    assert container.files
    for mount in container.plan.mounts:
        if mount.kind != "volume":
            continue
        volumes.provide(directory := os.path.dirname(mount.source))
        container.record.pins.add(_pin(container, directory))
        with forks.doing(f"use the volume {mount.volume}", "if its file system has purged it, remove the volume"):
            is_wanted = needs_filling(directory) and mount.fills
        if is_wanted:
            root = storage.root(container.files)
            try:
                fds = storage.namespaces.users, storage.namespaces.stage, root
                forks.call(functools.partial(work, root, mount), *fds, waiting=waiting, seconds=None)
            finally:
                os.close(root)


def take_for_later(job: "Job", container: "Container", waiting: Callable[[], None]) -> None:
    """For one that has only been created. `cp` must not come before the filling, which it would prevent."""
    if _directories(container):
        with job.holding(container, lambda _: waiting()) as files, files.lock:
            take(job.storage, container, waiting)


def release(container: "Container") -> None:
    if not container.record.pins:
        return
    from ..images import lasting

    while container.record.pins:
        lasting.unpin(container.record.pins.pop())


def remove_anonymous(storage: Storage, container: "Container") -> None:
    """Removes those of a container that has been released, unless another has them too."""
    for directory in _directories(container):
        if is_within(directory, storage.directory):
            with contextlib.suppress(OSError):
                os.rmdir(f"{directory}/pins")
                storage.remove(directory)
