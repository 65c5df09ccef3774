"""Where the records of containers are stored: one root-owned file each, written before a sandbox is claimed."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator

from ..common.errors import SdockerError
from ..common.files import write_file
from ..wire import container_record, files, schema
from ..wire.container_record import Record

STATE = "/var/lib/sdocker"
# conf/epilog looks into these two, and sites keep edited copies of it.
DIRECTORY = f"{STATE}/containers"
REMOVED = "/run/sdocker/ended"
PREFIX = "sdocker"
NAME = re.compile(rf"{PREFIX}-(\d+)-(?:.+-)?[0-9a-f]{{12}}")
MAX_REMOVED, MAX_REMOVED_BYTES = 1000, 16 * 1024 * 1024
log = logging.getLogger(__name__)


def _listed(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


def _job_of(name: str) -> int:
    return int(name.split("-")[1])


def new_name(job: int, name: str, container_id: str) -> str:
    return "-".join(filter(None, [PREFIX, str(job), name[:24], container_id[:12]]))


def sandbox_name(name: str) -> str:
    """A sandbox is older than its job's claim, so only the end of its name is its record's."""
    return f"{PREFIX}-0-{name[-12:]}"


def in_docker(record: Record) -> str:
    """Docker's name for it. Release 0.1 gave it the record's."""
    return sandbox_name(record.container) if record.directory else record.container


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


class Records:
    """Those of removed containers are apart, in a directory for each job, since nothing of them needs a reaper."""

    def __init__(self, directory: str = DIRECTORY, removed: str = REMOVED) -> None:
        self._directory, self._removed = directory, removed
        # What a full disk has refused. It stands in for the file, so that a container can be ended all the same.
        self._unwritten: dict[str, Record] = {}
        self._logged: set[str] = set()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against the other threads, and against the epilog, which is another process."""
        fd = os.open(self._directory, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            # Closing alone would leave it locked while a child that is being started still shares the descriptor.
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def _paths(self, name: str) -> tuple[str, str]:
        return f"{self._directory}/{name}", f"{self._removed}/{_job_of(name)}/{name}"

    def _read(self, name: str, is_removed: bool) -> Record | None:
        path = self._paths(name)[is_removed]
        try:
            with open(path, "rb") as file:
                return self._unwritten.get(name) or container_record.read(file.read(), is_removed)
        except FileNotFoundError:
            return None
        except (OSError, files.Unreadable) as error:
            if name not in self._logged:
                self._logged.add(name)
                log.warning("can't read %s, so its container stays until its job ends: %s", path, error)
            return Record(name, _job_of(name), "unknown")

    def get(self, name: str) -> Record | None:
        return self._read(name, is_removed=False) or self._read(name, is_removed=True)

    def names(self, job: int | None = None) -> list[str]:
        """Of the containers that Docker may have."""
        return [name for name in _listed(self._directory) if NAME.fullmatch(name) and job in (None, _job_of(name))]

    def each(self, job: int | None = None) -> Iterator[Record]:
        """The records of those names, each read when its turn comes. One that has gone by then is left out."""
        return filter(None, map(self.get, self.names(job)))

    def present(self) -> list[Record]:
        """Of one moment, so that none is missed that takes another's place."""
        with self.locked():
            return [*self.each()]

    def removed_names(self, job: int) -> list[str]:
        return [*filter(NAME.fullmatch, _listed(f"{self._removed}/{job}"))]

    def jobs_with_removed(self) -> list[int]:
        return [int(name) for name in _listed(self._removed) if name.isdecimal()]

    def write(self, record: Record) -> None:
        write_file(self._paths(record.container)[0], schema.encode(record), 0o600)
        self._unwritten.pop(record.container, None)

    def write_or_remember(self, record: Record) -> None:
        try:
            self.write(record)
        except SdockerError:
            self._unwritten[record.container] = record

    def write_remembered(self) -> None:
        for name in [*self._unwritten]:
            with self.locked():
                record = self._unwritten.get(name)
                if record and os.path.exists(self._paths(name)[0]):
                    self.write_or_remember(record)
                else:
                    self._unwritten.pop(name, None)

    def move_to_removed(self, record: Record) -> None:
        """Without room for it there, it is forgotten early."""
        present, removed = self._paths(record.container)
        with contextlib.suppress(OSError, SdockerError):
            os.makedirs(os.path.dirname(removed), 0o700, exist_ok=True)
            write_file(removed, schema.encode(record), 0o600)
            self._drop_oldest(os.path.dirname(removed))
        _unlink(present)
        self._unwritten.pop(record.container, None)

    @staticmethod
    def _drop_oldest(directory: str) -> None:
        total = 0
        for count, entry in enumerate(sorted(os.scandir(directory), key=lambda entry: -entry.stat().st_mtime_ns)):
            total += entry.stat().st_size
            if count >= MAX_REMOVED or total > MAX_REMOVED_BYTES:
                os.unlink(entry.path)

    def delete(self, name: str) -> None:
        for path in reversed(self._paths(name)):
            _unlink(path)
        self._unwritten.pop(name, None)
        self._logged.discard(name)

    def delete_removed(self, job: int) -> None:
        shutil.rmtree(f"{self._removed}/{job}", ignore_errors=True)
