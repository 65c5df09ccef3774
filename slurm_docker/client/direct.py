"""Direct mode: plans and launches in this process, for a user who may use Docker's socket."""

import contextlib
import os
import random
import socket
from collections.abc import Mapping
from typing import Any

from ..common import mountinfo
from ..common.errors import OutsideJob, SdockerError, tell
from ..common.frozen import replace
from ..common.units import is_within
from ..containers import planning
from ..daemon import callers
from ..devices import inventory
from ..images.cache import ImageCache
from ..images.store import ImageStore
from ..plan import references
from ..plan.container import Caller
from ..plan.model import Plan
from ..plan.mounts import source_refusal
from ..privileged.process import Process
from ..rootfs import overrides
from ..runtime import pipeline, sandbox
from ..runtime.api import Engine
from ..runtime.statedir import StateDirectory
from ..slurm import cgroups
from ..wire import config, schema
from ..wire.run import Description, RunRequest, Started, TaskView
from ..wire.values import Allocation, Mount, Selection
from .callbacks import User
from .site import needs_daemon
from .sources import Source, make_directories


def _allocation(process: Process) -> Allocation:
    own = cgroups.of_membership(process.read("cgroup"))
    env = os.environ
    if place := cgroups.locate(own):
        return cgroups.allocation(own, place.job, place.step)
    if not (env.get("SLURM_JOB_ID", "").isdigit() and _under_slurmstepd()):
        raise OutsideJob(env.get("SLURM_JOB_ID", ""))
    # Slurm uses no cgroups here, so a native task has no limits beyond its affinity either.
    return cgroups.allocation(own, int(env["SLURM_JOB_ID"]), env.get("SLURM_STEP_ID", "batch"))


def _under_slurmstepd() -> bool:
    pid = os.getppid()
    while pid > 1:
        try:
            with open(f"/proc/{pid}/stat", errors="replace") as file:
                name, _, rest = file.read().rpartition(")")
        except OSError:
            # With hidepid, root's processes can't be seen; Slurm sets this variable only in tasks.
            return "SLURMD_NODENAME" in os.environ
        if name.endswith("(slurmstepd"):
            return True
        pid = int(rest.split()[1])
    return False


def _origin(path: str, mounts: list[mountinfo.Entry]) -> tuple[str, str]:
    covering = max(reversed([m for m in mounts if is_within(path, m.point)]), key=lambda mount: len(mount.point))
    return covering.device, os.path.normpath(f"{covering.root.rstrip('/')}/{os.path.relpath(path, covering.point)}")


def _docker_sees(path: str) -> bool:
    """Docker resolves a path among the host's mounts, where a job's private /tmp is another directory."""
    try:
        return _origin(path, mountinfo.read()) == _origin(path, mountinfo.read(1))
    except (OSError, ValueError):
        return True


def _for_docker(plan: Plan, sources: Mapping[Mount, Source | None]) -> list[Mount]:
    mounts = []
    for mount in plan.mounts:
        source = sources.get(mount)
        if mount.kind != "bind":
            mounts.append(mount)
        elif source and _docker_sees(source.path):
            mounts.append(replace(mount, source=source.path))
        elif source and mount.origin == "user":
            raise SdockerError(
                f"{mount.source} is private to this job, so Docker can't mount it",
                "use another directory, or ask the admins to run sdockerd",
            )
        elif source and mount.origin == "default":
            tell(f"warning: {mount.source} is not mounted: it is private to this job")
    return mounts


def _make_mount_points(mounts: list[Mount]) -> None:
    """Those inside another bind, which Docker would create as root."""
    for index, mount in enumerate(mounts):
        outer = next((each for each in reversed(mounts[:index]) if is_within(mount.target, each.target)), None)
        if outer and outer.kind == "bind":
            path = os.path.join(outer.source, os.path.relpath(mount.target, outer.target))
            is_file = mount.kind == "bind" and not os.path.isdir(mount.source)
            try:
                make_directories(os.path.dirname(path) if is_file else path, contextlib.ExitStack())
                if not os.path.lexists(path):
                    os.close(os.open(path, os.O_CREAT, 0o644))
            except OSError as error:
                hint = "a target inside another mount must exist or be yours to create"
                raise SdockerError(f"can't create {mount.target} in the container: {error.strerror}", hint) from None


class Direct:
    mode = "direct"

    def __init__(self, user: User) -> None:
        self.user = user
        self.config = references.checked(config.read())
        self.engine = Engine(self.config.docker)

    def _caller(self) -> Caller:
        with contextlib.closing(Process(os.getpid())) as process:
            return callers.describe(callers.verify(process, os.getuid(), os.getgid()), _allocation(process))

    def gpus(self, task: TaskView) -> Selection:
        return planning.task_gpus(self.config, inventory.Cache(), self._caller(), task, direct=True)

    def plan(self, request: RunRequest) -> Description:
        # Read as sdockerd would read it, so that the same limits hold.
        caller, self.request = self._caller(), schema.load_strictly(RunRequest, schema.dump(request))
        if request.detach or request.reuse != "never":
            raise needs_daemon("a container that outlives its command, or that others enter,")
        # Not /tmp, which is often private to the job.
        self.state = StateDirectory(
            os.path.abspath(os.environ.get("SDOCKER_CACHE_DIR") or f"/var/tmp/sdocker-{os.getuid()}")
        )
        if not _docker_sees(os.path.realpath(self.state.directory)):
            raise SdockerError(
                f"Docker can't see this job's {self.state.directory}",
                "set SDOCKER_CACHE_DIR to another local directory",
            )
        self.state.tidy()
        store = ImageStore(self.config, self.engine, self.state, ImageCache(), os.getuid(), self.user)
        self.planned = planning.Planner(store, inventory.Cache(), caller, direct=True).plan(request)
        return self.planned.describe()

    def _start(self, name: str, configuration: dict[str, Any], listener: socket.socket) -> socket.socket:
        configuration["HostConfig"] |= {"AutoRemove": True, "ReadonlyRootfs": self.planned.read_only}
        if not name.endswith(sandbox.PROBE):
            configuration["WorkingDir"] = self.docker_workdir
        pipeline.start(self.engine, name, configuration)
        return sandbox.accept(listener)

    def start(self, sources: Mapping[Mount, Source | None]) -> tuple[int, Started]:
        plan = self.planned
        # No container knows of the others here, so chance has to spread them.
        cpus = sorted(os.sched_getaffinity(0))
        started = Started(sandbox.new_id(), tuple(random.sample(cpus, min(self.request.cpus, len(cpus)))))
        name = sandbox.docker_name("sdocker-direct", plan, started.id)
        for mount, source in sources.items():
            if source and (refusal := source_refusal(source.path, mount.origin, self.config)):
                raise refusal
        mounts = _for_docker(plan, sources)
        _make_mount_points(mounts)
        # Docker creates its working directory, but runc can't enter one on a root-squashed mount.
        binds = [mount.target for mount in mounts if mount.kind == "bind"]
        self.docker_workdir = next(
            (m.target for m in mounts if m.kind == "directory" and not is_within(m.target, *binds)), "/"
        )
        files, warnings = overrides.mounts(self.config, self.state, plan, name, self._start)
        with sandbox.start(self.config, self.state, plan, name, mounts + files, self._start) as control:
            return sandbox.hold_task(control, plan.hard_limits)[0].detach(), replace(started, warnings=warnings)
