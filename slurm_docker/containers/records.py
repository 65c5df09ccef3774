"""sdockerd's state: a root-owned file for each container, written before Docker hears of it."""

import contextlib
import json
import os
import shutil

from ..common.errors import SdockerError
from ..common.files import write_file
from ..common.frozen import dataclass
from ..plan.model import Plan
from ..privileged.process import Process
from ..wire import schema
from ..wire.run import TaskView
from ..wire.values import Allocation, Metadata

STATE = "/var/lib/sdocker"
DIRECTORY = f"{STATE}/containers"
PREFIX = "sdocker"
# A directory for each job, with the records of containers that Docker no longer has.
ENDED = "/run/sdocker/ended"
MAX_ENDED, MAX_ENDED_BYTES = 1000, 16 * 1024 * 1024
DOORS = "/run/sdocker/doors"


@dataclass(frozen=True)
class Details:
    plan: Plan
    metadata: Metadata


@dataclass(frozen=True)
class Record:
    container: str
    job: int = 0
    step: str = ""
    step_cgroup: str = ""
    uid: int = -1
    user: str = ""
    image: str = ""
    image_id: str = ""
    gpus: tuple[str, ...] = ()
    started: str = ""
    shim_pid: int = 0
    shim_birth: str = ""
    # Why it ended, if that is known before Docker can remove it.
    result: str = ""
    # As the user knows it.
    id: str = ""
    name: str = ""
    launch: str = ""
    created_ns: int = 0
    ended: str = ""
    status: int = 0
    # What stays of it until `rm` or the job's end: this record, Docker's container too, and that for the next step.
    stays_known: bool = False
    stays_in_docker: bool = False
    is_reusable: bool = False
    # Nobody can change its files any more, so Docker may read them.
    is_sealed: bool = False
    # Details as JSON, apart from the rest, so that a container can be ended whatever becomes of their form.
    packed: str = ""
    version: int = 1

    @property
    def door(self) -> str:
        return f"{DOORS}/{self.id[:32]}"

    def is_idle(self) -> bool:
        """Whether its first process runs with no task. A reusable container's waits like that to be sealed."""
        if (shim := self.shim()) is None:
            return False
        with contextlib.closing(shim), contextlib.suppress(OSError):
            return not shim.read(f"task/{shim.pid}/children")
        return False

    def is_sibling(self, allocation: Allocation, task: TaskView) -> bool:
        """Whether it was started for another rank of the task's own launch."""
        return self.launch == f"{allocation.step}:{task.launch}"

    def details(self) -> Details:
        try:
            return schema.load(Details, json.loads(self.packed))
        except (ValueError, SdockerError):
            raise SdockerError(f"{self.name} was started by another release of sdocker", "start it again") from None

    def shim(self) -> Process | None:
        """The container's first process, if it still runs."""
        with contextlib.suppress(OSError):
            process = Process(self.shim_pid)
            with contextlib.suppress(OSError):
                if process.birth() == self.shim_birth:
                    return process
            process.close()
        return None


def pack(plan: Plan, metadata: Metadata) -> str:
    return json.dumps(Details(plan, metadata), default=vars)


def save(record: Record, directory: str = DIRECTORY) -> None:
    write_file(f"{directory}/{record.container}", json.dumps(vars(record)).encode(), 0o600)


def load(name: str, directory: str = DIRECTORY) -> Record | None:
    """A record that a crash cut short still names its container."""
    try:
        with open(f"{directory}/{name}", "rb") as file:
            return schema.load(Record, json.load(file))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, SdockerError):
        return Record(name)


def _listed(directory: str) -> list[str]:
    try:
        return [name for name in os.listdir(directory) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def save_ended(record: Record) -> None:
    directory = f"{ENDED}/{record.job}"
    with contextlib.suppress(OSError, SdockerError):
        os.makedirs(directory, 0o700, exist_ok=True)
        save(record, directory)
        total = 0
        for count, entry in enumerate(sorted(os.scandir(directory), key=lambda entry: -entry.stat().st_mtime_ns)):
            total += entry.stat().st_size
            if count >= MAX_ENDED or total > MAX_ENDED_BYTES:
                os.unlink(entry.path)


def ended(job: int, limit: int | None = None) -> list[Record]:
    return [*filter(None, (load(name, f"{ENDED}/{job}") for name in _listed(f"{ENDED}/{job}")[:limit]))]


def jobs_with_ended() -> list[int]:
    return [int(name) for name in _listed(ENDED)]


def forget_ended(job: int, name: str = "") -> None:
    """One container, or all of the job's."""
    if name:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{ENDED}/{job}/{name}")
    else:
        shutil.rmtree(f"{ENDED}/{job}", ignore_errors=True)


def names(job: int | None = None) -> list[str]:
    start = f"{PREFIX}-" if job is None else f"{PREFIX}-{job}-"
    return [name for name in _listed(DIRECTORY) if name.startswith(start)]


def delete(name: str) -> bool:
    """True for the one caller that deleted it: the daemon and the epilog can race."""
    try:
        os.unlink(f"{DIRECTORY}/{name}")
    except FileNotFoundError:
        return False
    return True
