"""Plans and starts a container in direct mode, where `Direct` takes the place of the keeper's client."""

import contextlib
import functools
import os
import random
import socket
from collections.abc import Mapping, Sequence

from ..common import mountinfo
from ..common.errors import SdockerError, tell
from ..common.frozen import replace
from ..common.units import clean_path, is_within
from ..devices import cdi, inventory
from ..images.callbacks import User
from ..keeper import callers, planning
from ..plan import accounts, ids, networks, references
from ..plan.container import Caller
from ..plan.model import OUTSIDE_COMMANDS, Plan
from ..plan.mounts import is_reserved, source_refusal
from ..rootfs.sources import Source, make_directories
from ..slurm import controller
from ..wire import config, schema
from ..wire.driver import Inventory
from ..wire.run import Description, Process, RunRequest, Started, TaskView
from ..wire.values import Account, IdMaps, Image, Metadata, Mount, Networking, Port, Selection
from . import configuration, overrides, pipeline, supervisor
from .api import Docker
from .images import Images
from .state import StateDirectory


def unavailable(what: str) -> SdockerError:
    return SdockerError(
        f"{what} is not possible in direct mode",
        "there a container ends and goes with its command; `sdocker doctor` says what the other mode needs",
    )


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
                "use another directory",
            )
        elif source and mount.origin == "default":
            tell(f"warning: {mount.source} is not mounted: it is private to this job")
    return mounts


def _make_mount_points(mounts: list[Mount]) -> None:
    """Creates the mount points that lie inside another bind, since Docker would create them as root."""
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


class Node:
    """What the planner asks of the node. Nothing can be read of an image's files before a container runs."""

    sees_all_gpus = False

    def __init__(self, policy: config.Config, caller: Caller, user: User) -> None:
        self.config = policy
        self.caller = caller
        self.user = user
        self.docker = Docker(policy.docker)
        self._inventory = functools.cache(inventory.query)

    @functools.cached_property
    def state(self) -> StateDirectory:
        # Not /tmp, which is often private to the job.
        directory = os.path.abspath(os.environ.get("SDOCKER_CACHE_DIR") or f"/var/tmp/sdocker-{os.getuid()}")
        state = StateDirectory(directory)
        if not _docker_sees(os.path.realpath(directory)):
            hint = "set SDOCKER_CACHE_DIR to another local directory"
            raise SdockerError(f"Docker can't see this job's {directory}", hint)
        state.tidy()
        return state

    @property
    def images(self) -> Images:
        return Images(self.config, self.docker, self.state, self.user)

    @functools.cached_property
    def specs(self) -> cdi.Specs:
        return cdi.Specs(self.docker.info.get("CDISpecDirs") or (), for_docker=True)

    def image(self, request: RunRequest) -> Image:
        return self.images.obtain(request)

    def account(self, image: Image, user: str) -> Account:
        if user not in accounts.ROOT_NAMES:
            raise unavailable(f"--user {user}")
        return accounts.ROOT

    def maps(self, account: Account, image: Image) -> IdMaps:
        return ids.maps(account.uid, account.gid, self.caller.identity)

    def inventory(self) -> Inventory:
        return self._inventory(self.config.gpus.nvml_timeout_seconds)

    def usable(self, paths: Sequence[str]) -> Sequence[str]:
        # Even to ask for access is to ask the device filter, and it opens nothing.
        return [path for path in paths if os.access(path, os.R_OK) or os.access(path, os.W_OK)]

    def file_with(self, text: str) -> str:
        return self.state.file_with(text)


class Direct:
    mode = "direct"

    def __init__(self, user: User) -> None:
        self.user = user
        self.config = references.checked(config.read())

    @functools.cached_property
    def node(self) -> Node:
        return Node(self.config, callers.own_caller(), self.user)

    def _planner(self) -> planning.Planner:
        return planning.Planner(self.config, self.node.caller, self.node, direct=True)

    def gpus(self, task: TaskView) -> Selection:
        return self._planner().task_gpus(task)

    def first_node(self) -> str:
        allocation = self.node.caller.allocation
        return controller.first_node(allocation.job, allocation.step, allocation.run)

    def plan(self, request: RunRequest) -> Description:
        planner = self._planner()
        # It is read as a keeper would read it, so that the same limits hold.
        self.request = schema.load_strictly(RunRequest, schema.dump(request))
        if request.metadata.health_check.test[1:] or request.metadata.log_size != Metadata().log_size:
            raise unavailable("a health check or --log-opt")
        if any(mount.image_path for mount in request.mounts):
            raise unavailable("--mount type=image")
        if request.pids_limit > 0:
            raise unavailable("--pids-limit")
        if request.detach or request.only_creates or request.reuse != "never":
            raise unavailable("a container that outlives its command, or that others enter,")
        if request.volumes_from or any(mount.volume for mount in request.mounts):
            raise unavailable("a named volume, or another container's,")
        if networks.uses_own(request) or replace(request.networking, exposed=()) != Networking():
            raise unavailable(f"--network {request.network[:200]}" if networks.uses_own(request) else "-P or --dns")
        plan = planner.plan(request)
        _check_volumes(plan.image)
        if (plan.root or request.writable) and not request.dry_run:
            plan = replace(plan, image=self.node.images.owned(plan.image, plan.identity, plan.allocation.job))
        self.planned = plan
        return plan.describe()

    def _start(self, plan: Plan, name: str, mounts: Sequence[Mount], workdir: str = "/") -> socket.socket:
        shim = self.node.state.shim()
        commands = [Mount("bind", f"{OUTSIDE_COMMANDS}/{each}", shim, read_only=True) for each in plan.outside_commands]

        def start_container(entrypoint: list[str], own: list[Mount]) -> None:
            settings = configuration.make(self.config, plan, entrypoint, [*own, *commands, *mounts], workdir)
            pipeline.start(self.node.docker, name, settings)

        return supervisor.start(self.node.state, start_container)

    def start(
        self,
        opened: Mapping[Mount, Source | None],
        variables: Mapping[str, str],
        process: Process,
        ports: tuple[Port, ...],
    ) -> tuple[list[int], Started]:
        plan = self.planned
        # No container knows of the others here, so chance has to spread them.
        cpus = sorted(os.sched_getaffinity(0))
        started = Started(plan.new_id(), tuple(random.sample(cpus, min(self.request.cpus, len(cpus)))))
        name = "-".join(filter(None, ["sdocker-direct", str(plan.allocation.job), plan.name[:24], started.id[:12]]))
        for mount, source in opened.items():
            if source and (refusal := source_refusal(source.path, mount.origin, self.config)):
                raise refusal
        mounts = _for_docker(plan, opened)
        _make_mount_points(mounts)
        # Docker creates its working directory, but runc can't enter one on a root-squashed mount.
        binds = [mount.target for mount in mounts if mount.kind == "bind"]
        workdir = next((m.target for m in mounts if m.kind == "directory" and not is_within(m.target, *binds)), "/")
        files, warnings = overrides.mounts(
            self.node.state, plan, lambda bare, own: self._start(bare, f"{name}.probe", own)
        )
        with self._start(plan, name, mounts + files, workdir) as control:
            return [supervisor.hold_task(control, plan.hard_limits)], replace(started, warnings=warnings)
