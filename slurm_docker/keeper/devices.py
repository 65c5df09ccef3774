"""The task's devices other than its GPUs. One rule holds for all: a container gets those that its task may open."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence

from ..common import caching
from ..devices import cdi, driver, drm
from ..plan.model import Device
from ..slurm import conf, controller, gres
from ..wire.addresses import NO_JOB
from ..wire.config import Devices
from ..wire.values import Allocation

# Not umad and issm, which manage the fabric. EFA's devices are uverbs too.
VERBS, CONNECTION_MANAGER = "/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm"


def share(allocation: Allocation, name: str) -> controller.Share:
    """What the job has of a GRES on this node."""
    return controller.shares(allocation.job, conf.node_name(), allocation.run).get(name, controller.Share())


@caching.for_seconds(2)
def _configured() -> tuple[dict[str, list[tuple[str, ...]]], bool]:
    """Returns the node's devices in gres.conf, and whether Slurm filters them. Its files may be on a file server."""
    return gres.devices(conf.node_name()), conf.is_on("cgroup.conf", "ConstrainDevices")


def _of_gres(allocation: Allocation, filtered: bool) -> tuple[list[Device], set[str]]:
    """The devices that may be the task's, and the real paths of all that Slurm hands out."""
    own = []
    managed: set[str] = set()
    for name, devices in _configured()[0].items():
        for index, files in enumerate(devices):
            managed.update(map(os.path.realpath, files))
            is_gpu = name == "gpu" and (files[0].startswith("/dev/nvidia") or os.path.exists(drm.KFD))
            # Without a filter, the task can open them all.
            if not is_gpu and (filtered or index in share(allocation, name).indices):
                own.append(Device(name, files[0], files))
    return own, managed


def _of_cdi(kinds: Sequence[str], specs: cdi.Specs, allocation: Allocation, named: Sequence[str]) -> Iterator[Device]:
    """No cgroup filters a spec's mounts and hooks, so here the job's share counts, and not only the client's word."""
    for kind in kinds:
        jobs, managed = _of_gres(allocation, filtered=False)
        foreign = managed - {os.path.realpath(path) for each in jobs for path in each.files}
        for device, own in specs.of_kind(kind):
            # One with no file of its own is nobody's in particular, so it has to be asked for.
            if (own or device.name in named) and not foreign & {*map(os.path.realpath, device.files)}:
                yield device


def _by_pattern(site_patterns: Sequence[str], managed: set[str]) -> Iterator[Device]:
    patterns = {"infiniband": VERBS, "rdma_cm": CONNECTION_MANAGER} | {each: each for each in site_patterns}
    for kind, pattern in patterns.items():
        for path in sorted(glob.glob(pattern)):
            if os.path.realpath(path) not in managed:
                yield Device(kind, path, (path,))


def of_task(
    policy: Devices,
    specs: cdi.Specs,
    allocation: Allocation,
    named: Sequence[str],
    can_open: Callable[[Sequence[str]], Sequence[str]],
) -> list[Device]:
    """`can_open` returns those of some paths that the task may open."""
    if allocation.job == NO_JOB:
        return []
    found, managed = _of_gres(allocation, filtered=_configured()[1])
    found += [*_by_pattern(policy.files, managed), *_of_cdi(policy.cdi_kinds, specs, allocation, named)]
    paths = sorted({path for each in found for path in each.files if driver.is_reachable(path)})
    usable = {*can_open(paths)} & {*paths} if paths else set()
    return [each for each in found if {*each.files} <= usable]
