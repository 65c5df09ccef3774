"""Who a task is, and what Slurm has given it."""

import functools
import os
import resource

from ..common import caching, kernel, names
from ..common.errors import OutsideJob
from ..plan.container import Caller
from ..slurm import cgroups
from ..wire.shim_protocol import LIMITS
from ..wire.values import Identity


@caching.for_seconds(60)
def own_identity() -> Identity:
    uid = os.getuid()
    gid = os.getgid()
    groups = tuple(sorted({*os.getgroups()}))
    group_names = tuple((number, names.group(number)) for number in sorted({gid, *groups}))
    return Identity(uid, gid, groups, *names.user(uid), group_names)


@functools.cache
def _hard_limits() -> tuple[int, ...]:
    return tuple(resource.getrlimit(number)[1] for number in range(LIMITS))


def describe(pid: int, place: cgroups.Place) -> Caller:
    """Describes a process that has this one's identity."""
    allocation = cgroups.allocation(cgroups.of_process(pid), place.job, place.step)
    return Caller(own_identity(), allocation, _hard_limits(), kernel.node_memory())


def own_caller() -> Caller:
    """Describes this process, for direct mode and for the job's own Docker."""
    place = cgroups.own_place()
    if place is None:
        raise OutsideJob(os.environ.get("SLURM_JOB_ID", ""))
    return describe(os.getpid(), place)
