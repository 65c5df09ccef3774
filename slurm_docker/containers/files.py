"""Keeps what containers' files lie on for as long as their records need it, and removes it afterwards."""

import contextlib
import os
from collections.abc import Callable

from ..rootfs import workdir
from ..rootfs.files import FileMounts
from ..rootfs.layers import DockerLayers
from ..runtime.api import Engine
from ..wire.config import Config
from ..wire.container_record import Record
from .records import Records
from .states import WITH_FILES
from .supervisor import Supervisor

# Scripts leave out --rm for thousands of containers, whose files would fill the disk.
UNNAMED_KEPT = 4


def directory_of(record: Record, config: Config, engine: Engine) -> str:
    return f"{workdir.of(config, engine)}/containers/{record.directory}"


def sibling_of(record: Record, records: Records, stack: contextlib.ExitStack) -> int | None:
    """The mount namespace of a running container that has this one's changes, for as long as `stack` is open."""
    for other in map(records.get, records.names(record.job) if record.keep == "files" else [record.container]):
        if other and other.state == "running" and other.directory == record.directory:
            namespace = stack.enter_context(Supervisor(other).mount_namespace())
            if namespace is not None:
                return namespace
    return None


class Files:
    def __init__(self, records: Records) -> None:
        self.records, self.layers, self.mounts = records, DockerLayers(), FileMounts()

    def _in_use(self) -> list[Record]:
        return [record for record in self.records.present() if record.state in (*WITH_FILES, "unknown")]

    def images_in_use(self) -> set[str]:
        return {record.lower for record in self._in_use() if record.lower.startswith("sha256:")}

    def hold_images(self, engine: Engine, shim: Callable[[], str]) -> None:
        if in_use := self.images_in_use():
            self.layers.hold(engine, in_use, shim())

    def release_images(self, config: Config, engine: Engine) -> None:
        # A record that can't be read may be of any image.
        if all(record.state != "unknown" for record in self._in_use()):
            directory = workdir.of(config, engine)
            self.layers.release(engine, directory, self.images_in_use, lingers=config.docker.spare_containers)

    def remove_unused(self, directory: str, runs_here: Callable[[int], bool]) -> None:
        # In this order, as a record is written before its directory is made.
        changes, in_use = workdir.entries(f"{directory}/containers"), self._in_use()
        needed = {record.directory for record in in_use}
        doubtful = {str(record.job) for record in in_use if record.state == "unknown"}
        self.mounts.release(directory, {(record.job, record.lower) for record in in_use}, runs_here)
        ended = [path for path in changes if os.path.basename(path) not in needed]
        needed |= self._of_ended(ended)
        for path in ended:
            if (name := os.path.basename(path)) not in needed and name.partition("-")[0] not in doubtful:
                workdir.remove(path)

    def _of_ended(self, paths: list[str]) -> set[str]:
        """Those that stay for `cp` and `commit`: of containers that were given a name, and of a job's latest others."""
        kept: set[str] = set()
        for job in {os.path.basename(path).partition("-")[0] for path in paths}:
            # In this order, as a record moves from the first list to the second.
            names = {
                name[-12:]: name for name in (*self.records.names(int(job)), *self.records.removed_names(int(job)))
            }
            own = [path for path in paths if os.path.basename(path).startswith(f"{job}-") and path[-12:] in names]
            unnamed = sorted((path for path in own if names[path[-12:]].count("-") == 2), key=os.path.getmtime)
            kept.update(map(os.path.basename, {*own} - {*unnamed[:-UNNAMED_KEPT]}))
        return kept
