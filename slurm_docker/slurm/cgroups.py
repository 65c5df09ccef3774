"""Finds the job that a process belongs to, and its limits, from the cgroups that hold it."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..common import caching, kernel, mountinfo
from ..common.frozen import dataclass, replace
from ..common.units import is_within
from ..wire.values import Allocation

STEP = r"/step_(?P<step>[\w+.]+)"
V1 = re.compile(rf"(?P<top>.*/slurm(?:_[^/]+)?/uid_\d+/job_(?P<job>\d+)){STEP}(?:/task_\w+)?")
# From Slurm 26.05 on, the job's directory is named by its SLUID.
V2 = re.compile(rf"(?P<top>.*/(?:[^/]+_)?slurmstepd\.scope/(?:job_(?P<job>\d+)|s[0-9A-Z]{{13}})){STEP}/user/task_\w+")
UNLIMITED = 2**62


@dataclass(frozen=True)
class Cgroup:
    # Empty for cgroup v2.
    controllers: tuple[str, ...]
    mount_point: str
    directory: str

    def upwards(self, start: str = "") -> Iterator[str]:
        directory = start or self.directory
        while is_within(directory, self.mount_point):
            yield directory
            directory = directory.rpartition("/")[0]


class Place(NamedTuple):
    job: int
    step: str
    step_cgroup: str


def parse(membership: str, mounts: list[mountinfo.Entry]) -> list[Cgroup]:
    """Returns the cgroups in the text of /proc/PID/cgroup, for each hierarchy that is mounted."""
    found = []
    for line in membership.split("\n")[:-1]:
        _, names, path = line.split(":", 2)
        controllers = tuple(filter(None, names.split(",")))
        for mount in mounts:
            fits = mount.kind == ("cgroup" if controllers else "cgroup2") and set(controllers) <= set(mount.options)
            if fits and is_within(path, mount.root) and ".." not in path.split("/"):
                found.append(
                    Cgroup(controllers, mount.point, (mount.point + path[len(mount.root.rstrip("/")) :]).rstrip("/"))
                )
                break
    return found


@caching.for_seconds(2)
def _mounts() -> list[mountinfo.Entry]:
    return mountinfo.read(kind="cgroup")


@caching.for_seconds(2)
def of_membership(text: str) -> list[Cgroup]:
    return parse(text, _mounts())


def of_process(pid: int) -> list[Cgroup]:
    return of_membership(os.fsdecode(kernel.read(f"/proc/{pid}/cgroup")))


def _is_roots(directory: str) -> bool:
    status = os.stat(directory)
    return status.st_uid == 0 and not status.st_mode & 0o022


def _job_of_stepd(step_directory: str) -> int | None:
    for pid in pids(f"{step_directory}/slurm"):
        if title := re.match(r"slurmstepd: \[(\d+)\.", read(f"/proc/{pid}/cmdline")):
            return int(title[1])
    return None


def _of_slurm(cgroup: Cgroup) -> re.Match[str] | None:
    """Matches a cgroup that Slurm has made.

    Anyone with a cgroup of their own can imitate Slurm's names, but not its owner.
    """
    match = (V1 if cgroup.controllers else V2).fullmatch(cgroup.directory)
    # Only down to the job: Slurm 22.05 gives the v1 step directories to the user.
    return match if match and all(map(_is_roots, cgroup.upwards(match["top"]))) else None


def job_directories(cgroups: list[Cgroup]) -> list[str]:
    """Returns the job's cgroup in each hierarchy, as far as those still exist."""
    found = []
    for cgroup in cgroups:
        # Gone, or too long: under Slurm 22.05 the user can name the cgroups below a step.
        with contextlib.suppress(OSError):
            if match := _of_slurm(cgroup):
                found.append(match["top"])
    return found


def locate(cgroups: list[Cgroup]) -> Place | None:
    # These last, as from Slurm 25.05 on they have no process of the extern step to show that the job goes on.
    for cgroup in sorted(cgroups, key=lambda cgroup: bool({"freezer", "cpuacct"} & {*cgroup.controllers})):
        if match := _of_slurm(cgroup):
            step_cgroup = f"{match['top']}/step_{match['step']}"
            job = int(match["job"]) if match["job"] else _job_of_stepd(step_cgroup)
            if job is not None:
                return Place(job, match["step"], step_cgroup)
    return None


def _is_under_slurmstepd() -> bool:
    pid = os.getppid()
    while pid > 1:
        name, _, rest = read(f"/proc/{pid}/stat").rpartition(")")
        # With hidepid, root's processes can't be seen. Slurm sets this variable only in tasks.
        if not name:
            return "SLURMD_NODENAME" in os.environ
        if name.endswith("(slurmstepd"):
            return True
        pid = int(rest.split()[1])
    return False


def own_place() -> Place | None:
    """Returns this process's step. Where Slurm uses no cgroups, that has no `step_cgroup`."""
    if place := locate(of_process(os.getpid())):
        return place
    job = os.environ.get("SLURM_JOB_ID", "")
    if job.isdecimal() and _is_under_slurmstepd():
        return Place(int(job), os.environ.get("SLURM_STEP_ID", "batch"), "")
    return None


def step_by_variables(pid: int) -> str:
    found = re.search(r"(?:^|\0)SLURM_STEP_ID=(\d+)", read(f"/proc/{pid}/environ"))
    return found[1] if found else "batch"


def read(path: str) -> str:
    try:
        return kernel.read(path).decode(errors="replace").strip()
    except OSError:
        return ""


@caching.for_seconds(2)
def _setting(path: str) -> str:
    """A step's ranks have most of theirs in common."""
    return read(path)


def _values(cgroups: list[Cgroup], controller: str, v1_file: str, v2_file: str) -> Iterator[str]:
    """Yields a setting at every level from the task's upwards: Slurm puts limits on the step and the job."""
    v1 = [cgroup for cgroup in cgroups if controller in cgroup.controllers]
    return (
        value
        for cgroup in v1 or [cgroup for cgroup in cgroups if not cgroup.controllers]
        for directory in cgroup.upwards()
        if (value := _setting(f"{directory}/{v1_file if v1 else v2_file}"))
    )


def _lowest(values: Iterator[str]) -> int:
    return min((int(value) for value in values if value.isdigit()), default=UNLIMITED)


def allocation(cgroups: list[Cgroup], job: int, step: str, place: Place | None = None) -> Allocation:
    place = place or locate(cgroups)
    cpus = _values(cgroups, "cpuset", "cpuset.effective_cpus", "cpuset.cpus.effective")
    nodes = _values(cgroups, "cpuset", "cpuset.effective_mems", "cpuset.mems.effective")
    memory = _lowest(_values(cgroups, "memory", "memory.limit_in_bytes", "memory.max"))
    total = _lowest(_values(cgroups, "memory", "memory.memsw.limit_in_bytes", "memory.swap.max"))
    if not any("memory" in cgroup.controllers for cgroup in cgroups):
        total += memory  # v2 counts swap alone.
    return Allocation(
        job=job,
        step=step,
        cpus=next(cpus, ""),
        memory_nodes=next(nodes, ""),
        memory=memory if memory < UNLIMITED else 0,
        memory_and_swap=total if total < UNLIMITED else 0,
        run=os.stat(os.path.dirname(place.step_cgroup)).st_ino if place else 0,
    )


def pids(directory: str) -> list[int]:
    return [*map(int, read(f"{directory}/cgroup.procs").split())]


def tree(directory: str) -> Iterator[str]:
    """Yields a cgroup and those below it. os.walk recurses before Python 3.12, and a user may nest cgroups deeply."""
    waiting = [directory]
    while waiting:
        path = waiting.pop()
        yield path
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            waiting += [entry.path for entry in entries if entry.is_dir()]


def is_populated(directory: str) -> bool:
    return any(map(pids, tree(directory)))


def of_extern_step(cgroups: list[Cgroup], place: Place) -> list[Cgroup] | None:
    """Returns what `cgroups` would be in the extern step, where a process lasts as long as the job.

    From Slurm 25.05 on that step has no task, so one of these directories may not exist yet.
    """
    if not is_populated(f"{os.path.dirname(place.step_cgroup)}/step_extern"):
        return None
    found = []
    for cgroup in cgroups:
        if match := _of_slurm(cgroup):
            step = f"{match['top']}/step_extern{'' if cgroup.controllers else '/user'}"
            # Slurm sets no limit in cpuacct, so that one can be made for it.
            if not os.path.isdir(step) and "cpuacct" not in cgroup.controllers:
                return None
            # Slurm counts the task in which it has put a process of its own.
            tasks = [f"{step}/{name}" for name in ("task_0", "task_special") if os.path.isdir(f"{step}/{name}")]
            fallback = step if cgroup.controllers else f"{step}/task_sdocker"
            cgroup = replace(cgroup, directory=max(tasks, key=is_populated, default=fallback))
        found.append(cgroup)
    return found
