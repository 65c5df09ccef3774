"""Puts a container's plan together."""

import ipaddress
import json
import re

from ..common.errors import SdockerError
from ..common.frozen import dataclass, replace
from ..common.units import is_within, show_size
from ..wire.config import Config
from ..wire.run import RunRequest, Sharing
from ..wire.values import Account, Allocation, Identity, Image, Mount, Selection
from . import front_ends, mounts, networks, privileges
from .command import SCRIPTS
from .model import SLURM_COMMANDS, Driver, Plan

CAPABILITIES = ("compute", "compat32", "graphics", "utility", "video", "display", "ngx")
# Any of these in an image would have NVIDIA's hook add devices.
WIDENING = re.compile(
    r"NVIDIA_(IMEX_CHANNELS|GDS|MOFED|GDRCOPY|NVSWITCH|MIG_\w+)|DOCKER_RESOURCE_\w+|\w+_VISIBLE_DEVICES"
)
HOSTNAME = re.compile(r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,62}")
MUNGE = "/run/munge"
MAX_METADATA, MAX_SETTINGS = 32 * 1024, 256 * 1024


@dataclass(frozen=True)
class Caller:
    """What the kernel says of the process that asks."""

    identity: Identity
    allocation: Allocation
    hard_limits: tuple[int, ...]
    node_memory: int


def is_other_user(wanted: str, identity: Identity) -> bool:
    """Whether --user names someone else than the caller."""
    return wanted.partition(":")[0] not in ("", str(identity.uid), identity.name)


def identity_for(wanted: str, identity: Identity) -> Identity:
    """Returns who the command is on the node, whomever it appears as inside."""
    group = "" if is_other_user(wanted, identity) else wanted.partition(":")[2]
    known = _own_groups(identity)
    if group and group not in known:
        raise SdockerError(f"--user {wanted}: you are not in the group {group}", "`id` lists your groups")
    gid = known.get(group, identity.gid)
    groups = identity.groups if gid == identity.gid else tuple(sorted({identity.gid, *identity.groups}))
    return replace(identity, gid=gid, groups=groups, home=mounts.home_inside(identity.name, identity.home))


def _own_groups(identity: Identity) -> dict[str, int]:
    return {str(gid): gid for gid in (identity.gid, *identity.groups)} | {n: gid for gid, n in identity.group_names}


def privilege_warnings(request: RunRequest, identity: Identity, config: Config) -> tuple[str, ...]:
    foreign = [f"--group-add={group}" for group in request.groups if group not in _own_groups(identity)]
    unmet = [flag for flag in request.privileges if not privileges.is_granted(flag, request, config)]
    asked = ", ".join(dict.fromkeys([*unmet, *foreign]))[:400]
    if not asked:
        return ()
    if config.privileges.flags == "refuse":
        raise SdockerError(
            f"this site's policy refuses {asked}", "leave it out: the task's devices and memlock limit come anyway"
        )
    return (f"going on without {asked}: a container has your rights, devices and limits, and no more",)


def _check_hosts(request: RunRequest) -> None:
    for name in (*filter(None, [request.hostname]), *(name for name, _ in request.extra_hosts)):
        if not HOSTNAME.fullmatch(name):
            raise SdockerError(f"{name[:80]!r} is not a host's name", "use up to 63 letters, digits and _.-")
    for name, address in request.extra_hosts:
        try:
            if address != "host-gateway" and "%" in str(ipaddress.ip_address(address)):
                raise ValueError
        except ValueError:
            raise SdockerError(f"--add-host {name}: {address[:80]!r} is not an address", "write NAME:IP") from None


def _check_outside_commands(request: RunRequest) -> None:
    if not {*request.outside_commands} <= {*SLURM_COMMANDS, "ssh"}:
        raise SdockerError("only Slurm's commands and ssh can be run outside")
    if request.outside_commands and request.network != "host":
        raise SdockerError("Slurm's commands reach a container only on the host's network", "leave --network out")
    if request.outside_commands and request.detach:
        raise SdockerError("Slurm's commands can't reach a detached container", "leave out -d or --slurm-commands")


def check_name(name: str) -> None:
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,127}", name):
        raise SdockerError(f"{name[:200]!r} is not a container name", "use up to 128 letters, digits and _.-")


def check(request: RunRequest, caller: Caller, config: Config) -> None:
    """Makes the checks that need no image, so that a refusal comes before a long pull."""
    identity_for(request.user, caller.identity)
    if len(json.dumps(request.metadata, default=vars)) > MAX_METADATA:
        raise SdockerError("the labels and ports take more than 32 KiB", "use fewer or shorter ones")
    if not re.fullmatch(r"[0-9a-f]{0,12}", request.id_start):
        raise SdockerError(f"{request.id_start[:80]!r} is not the start of an ID")
    if front_ends.is_sandbox(request.front_end):
        privileges.capabilities(request)
    privilege_warnings(request, caller.identity, config)
    if re.search("[:\n]", request.home):
        raise SdockerError(f"the home {request.home[:80]!r} can't go into /etc/passwd", "mount it at a plainer path")
    _check_hosts(request)
    if request.name:
        check_name(request.name)
    networks.check(request, config)
    _check_outside_commands(request)
    if min(request.shm_size, request.memory, request.cpus) < 0:
        raise SdockerError("--shm-size, --memory and --cpus can't be negative")
    mounts.arrange(request, Image("", ""), "/home", config)


def capabilities(request: RunRequest, image: Image) -> list[str]:
    asked = {"compute", "utility", *request.driver_capabilities}
    asked.update(name.strip() for name in image.env.get("NVIDIA_DRIVER_CAPABILITIES", "").split(","))
    asked.update("graphics" for path in request.devices if is_within(path, "/dev/dri", "/dev/nvidia-modeset"))
    return [name for name in CAPABILITIES if asked & {name, "all"}]


def _engine_env(request: RunRequest, image: Image, selection: Selection, driver: Driver) -> dict[str, str]:
    env = {name: "" for name in image.env if WIDENING.fullmatch(name)} | dict(driver.edits.env)
    # Unset would mean `all` for an image that has CUDA_VERSION.
    env["NVIDIA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in selection.gpus) if driver.route == "hook" else "void"
    if selection.gpus and driver.route != "amd":
        env["NVIDIA_DRIVER_CAPABILITIES"] = ",".join(capabilities(request, image))
    return env


def _check_image(image: Image) -> None:
    if len(repr(image)) > MAX_SETTINGS:
        raise SdockerError(f"{image.name}'s variables and command take more than 256 KiB", "rebuild it with fewer")


def _shares_with_host(sharing: Sharing, request: RunRequest) -> bool:
    return sharing in ("host", "shared") or (sharing == "auto" and bool(request.task.launch))


def _extra_hosts(request: RunRequest) -> tuple[tuple[str, str], ...]:
    return tuple(
        (name, "127.0.0.1" if (address, request.network) == ("host-gateway", "host") else address)
        for name, address in request.extra_hosts
    )


def make(
    request: RunRequest,
    caller: Caller,
    image: Image,
    selection: Selection,
    driver: Driver,
    config: Config,
    account: Account | None = None,
) -> Plan:
    _check_image(image)
    identity = identity_for(request.user, caller.identity)
    warnings = selection.warnings + privilege_warnings(request, identity, config)
    if image.env.get(SCRIPTS, "").startswith(":"):
        left_out = ", ".join(image.env[SCRIPTS].split(":")[1:])[:400]
        warnings += (f"{image.name} has no shell for {left_out}, so the variables that are set there are missing",)
    memory = caller.allocation.memory or caller.node_memory
    if request.memory > memory:
        warnings += (f"--memory {show_size(request.memory)} is more than the task's {show_size(memory)}, which holds",)
    host_ipc = _shares_with_host(request.ipc, request)
    if host_ipc and request.shm_size and request.ipc != "host" and request.task.rank in ("", "0"):
        warnings += ("--shm-size has no effect, as this container shares the task's /dev/shm; add --ipc private",)
    if host_ipc:
        request = replace(request, mounts=(*request.mounts, Mount("bind", "/dev/shm", "/dev/shm", origin="launcher")))
    if account:
        identity = replace(identity, home=mounts.home_inside(account.name, account.home))
    identity = replace(identity, home=request.home or identity.home)
    is_sandbox = front_ends.is_sandbox(request.front_end)
    # With munge, a command could submit jobs as its caller.
    if account and "PMIX_NAMESPACE" in request.task.variables and not is_sandbox:
        # A PMIx server outside knows a rank by its uid, and only munge can tell it the real one.
        # An mpirun inside would prefer munge too, and hang, as it expects the uid that shows inside.
        request = replace(request, mounts=(*request.mounts, Mount("bind", MUNGE, MUNGE, True, origin="launcher")))
    home = "" if request.home or (is_sandbox and account) else identity.home
    arranged, workdir, unmounted = mounts.arrange(request, image, home, config)
    return Plan(
        image=image,
        identity=identity,
        allocation=caller.allocation,
        gpus=selection.gpus,
        driver=driver,
        mounts=arranged,
        workdir=workdir,
        network=request.network,
        networking=request.networking,
        host_ipc=host_ipc,
        host_pid=_shares_with_host(request.pid, request),
        shm_size=0 if host_ipc else request.shm_size or caller.allocation.memory or caller.node_memory // 2,
        read_only=request.read_only,
        log_driver=request.log_driver,
        outside_commands=tuple(dict.fromkeys(request.outside_commands)),
        hard_limits=caller.hard_limits,
        name=request.name,
        engine_env=_engine_env(request, image, selection, driver),
        site_env={} if is_sandbox else config.environment,
        warnings=warnings + unmounted,
        account=account,
        hostname=request.hostname,
        extra_hosts=_extra_hosts(request),
        pids_limit=max(request.pids_limit or front_ends.DEFAULTS[request.front_end].pids_limit, 0),
        memory_limit=request.memory if request.memory < memory else 0,
        is_filtered=privileges.is_filtered(request, config),
        may_mount=privileges.may_mount(request, config),
        capabilities=privileges.capabilities(request) if is_sandbox else (),
        no_new_privileges=request.no_new_privileges,
        id_start=request.id_start,
        front_end=request.front_end,
    )
