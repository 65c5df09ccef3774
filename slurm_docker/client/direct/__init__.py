"""Direct mode: plans and launches in this process, for a user who may use Docker's socket."""

import contextlib
import os
import random
import socket
from collections.abc import Mapping, Sequence

from ...common import mountinfo
from ...common.errors import OutsideJob, SdockerError, tell
from ...common.frozen import replace
from ...common.units import clean_path, is_within
from ...containers import planning
from ...daemon import callers
from ...devices import inventory
from ...images import sources as image_sources
from ...images.cache import ImageCache
from ...images.store import ImageStore
from ...plan import accounts, ids, references
from ...plan.container import Caller
from ...plan.model import OUTSIDE_COMMANDS, Plan
from ...plan.mounts import is_reserved, source_refusal
from ...privileged.process import Process
from ...runtime import pipeline, sandbox
from ...runtime.api import Engine
from ...runtime.statedir import StateDirectory
from ...slurm import cgroups, controller
from ...wire import config, schema
from ...wire.run import Description, RunRequest, Started, TaskView
from ...wire.values import Account, Allocation, IdMaps, Image, Mount, Selection
from ..callbacks import User
from ..site import needs_daemon
from ..sources import Source, make_directories
from . import configuration, copy, overrides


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


def _check_volumes(image: Image) -> None:
    """Docker would mount one over the shim."""
    for volume in image.volumes:
        if not volume.startswith("/") or is_reserved(clean_path(volume)) or is_within(clean_path(volume), "/dev"):
            raise SdockerError(f"{image.name} declares a volume at {volume}", "rebuild the image without that VOLUME")


class Images:
    """Docker has them, and nothing can be read of their files before a container runs."""

    def __init__(self, store: ImageStore, caller: Caller) -> None:
        self.store, self.caller = store, caller

    def image(self, request: RunRequest) -> Image:
        return image_sources.obtain_for_ranks(self.store, request, self.caller.allocation)

    def account(self, image: Image, user: str) -> Account:
        if user not in accounts.ROOT_NAMES:
            raise needs_daemon(f"--user {user}")
        return accounts.ROOT

    def maps(self, account: Account, image: Image) -> IdMaps:
        return ids.maps(account.uid, account.gid, self.caller.identity)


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

    def first_node(self) -> str:
        allocation = self._caller().allocation
        return controller.first_node(allocation.job, allocation.step, allocation.run)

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
        plan = planning.Planner(store, Images(store, caller), inventory.Cache(), caller, direct=True).plan(request)
        _check_volumes(plan.image)
        if (plan.root or request.writable) and not request.dry_run:
            plan = replace(plan, image=copy.owned(store, plan.image, plan.identity, caller.allocation.job))
        self.planned = plan
        return plan.describe()

    def _start(self, plan: Plan, name: str, mounts: Sequence[Mount], workdir: str = "/") -> socket.socket:
        shim = self.state.shim()
        commands = [Mount("bind", f"{OUTSIDE_COMMANDS}/{each}", shim, read_only=True) for each in plan.outside_commands]

        def starter(entrypoint: list[str], own: list[Mount], listener: socket.socket) -> socket.socket:
            settings = configuration.make(self.config, plan, entrypoint, [*own, *commands, *mounts])
            settings["HostConfig"]["ReadonlyRootfs"] = plan.read_only
            pipeline.start(self.engine, name, settings | {"WorkingDir": workdir})
            return sandbox.accept(listener)

        return sandbox.start(self.state, starter)

    def start(self, sources: Mapping[Mount, Source | None]) -> tuple[int, Started]:
        plan = self.planned
        # No container knows of the others here, so chance has to spread them.
        cpus = sorted(os.sched_getaffinity(0))
        started = Started(sandbox.new_id(), tuple(random.sample(cpus, min(self.request.cpus, len(cpus)))))
        name = "-".join(filter(None, ["sdocker-direct", str(plan.allocation.job), plan.name[:24], started.id[:12]]))
        for mount, source in sources.items():
            if source and (refusal := source_refusal(source.path, mount.origin, self.config)):
                raise refusal
        mounts = _for_docker(plan, sources)
        _make_mount_points(mounts)
        # Docker creates its working directory, but runc can't enter one on a root-squashed mount.
        binds = [mount.target for mount in mounts if mount.kind == "bind"]
        workdir = next((m.target for m in mounts if m.kind == "directory" and not is_within(m.target, *binds)), "/")
        files, warnings = overrides.mounts(self.state, plan, lambda bare, own: self._start(bare, f"{name}.probe", own))
        with self._start(plan, name, mounts + files, workdir) as control:
            return sandbox.hold_task(control, plan.hard_limits)[0].detach(), replace(started, warnings=warnings)
