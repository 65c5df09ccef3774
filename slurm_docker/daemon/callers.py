"""Learns who is asking, and from which job, from the kernel alone."""

import grp
import os
import pwd

from ..common.errors import SdockerError
from ..plan.container import Caller
from ..privileged.process import Process
from ..wire.values import Allocation, Identity


def outside_job(claimed_job: str) -> SdockerError:
    if claimed_job:
        return SdockerError(
            f"this process is in no step of a Slurm job, although SLURM_JOB_ID is {claimed_job[:20]}",
            "in salloc's shell, put srun in front; under srun, the site needs ProctrackType=proctrack/cgroup",
        )
    return SdockerError(
        "sdocker runs only inside a Slurm job",
        "put srun in front, or use a batch script; for a job that runs: srun --jobid=JOB --overlap",
    )


def _identity(uid: int, gid: int, groups: tuple[int, ...]) -> Identity:
    def group_name(number: int) -> str:
        try:
            return grp.getgrgid(number).gr_name
        except KeyError:
            return f"group{number}"

    try:
        entry = pwd.getpwuid(uid)
        name, home = entry.pw_name, entry.pw_dir
    except KeyError:
        name, home = f"user{uid}", ""
    names = tuple((number, group_name(number)) for number in sorted({gid, *groups}))
    return Identity(uid, gid, groups, name, home, names)


def describe(process: Process, uid: int, gid: int, allocation: Allocation) -> Caller:
    limits = process.hard_limits()
    isolated = tuple(kind for kind in ("pid", "ipc", "net") if not process.shares_namespace(kind))
    status = process.status()
    # A process can connect, and then execute a setuid program that has other groups and limits.
    if set(status["Uid"]) != {str(uid)} or set(status["Gid"]) != {str(gid)} or not process.shares_namespace("user"):
        raise SdockerError(
            "this process has changed its identity", "run sdocker outside user namespaces and setuid programs"
        )
    groups = tuple(sorted(set(map(int, status["Groups"]))))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Caller(_identity(uid, gid, groups), allocation, limits, memory, isolated)
