"""Takes a parsed `run` from request to running command."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn, Protocol

from .. import launcher
from ..common import signals
from ..common.errors import EXIT_FAILED, NoNamespaces, SdockerError, tell
from ..common.frozen import dataclass, field, replace
from ..common.units import is_within
from ..devices import observe
from ..images.callbacks import User
from ..keeper import client
from ..mpi import ranks
from ..plan import command as commands
from ..plan import front_ends, networks, privileges
from ..rootfs import sources
from ..slurm import conf
from ..wire import config, protocol, shim_protocol
from ..wire.run import Description, Process, RunRequest, Settings, Started, TaskView
from ..wire.values import Port, Selection
from . import services, surroundings

if TYPE_CHECKING:
    from .agent import RemoteShell


@dataclass(frozen=True)
class ContainerSpec:
    request: RunRequest
    command: commands.Command
    process: Process = Process()
    # Written inside before the command starts.
    files: dict[str, str] = field(default_factory=dict)
    remote_shell: "RemoteShell | None" = None
    # Those of stdin, stdout and stderr that the command is not to get.
    withheld: tuple[int, ...] = ()
    cidfile: str = ""
    # The targets of the mounts and the names of the variables that the user's config has added.
    configured: tuple[str, ...] = ()
    # Gives a command line to run outside when the command has ended, while the container still stands.
    afterwards: Callable[[Description, Started], Sequence[str]] | None = None


def for_this_task(settings: Settings, host: Mapping[str, str]) -> ContainerSpec:
    """Adds what the task's variables and its node imply to what the user has asked for."""
    request = settings.request
    process = settings.process
    request = replace(request, mounts=(*request.mounts, *ranks.mounts(host)))
    request, display = services.connected(request, host, process.env)
    defaults = ranks.variables({**host, **process.env}, (request.image, *process.arguments))
    command = commands.Command(
        process.arguments, process.entrypoint, display | process.env, defaults=defaults, tty=process.tty
    )
    return ContainerSpec(*surroundings.provided(request, command, host), process)


def again(name: str, settings: Settings, host: Mapping[str, str], detach: bool) -> ContainerSpec:
    """For the next start of a container. It has this task's GPUs and surroundings, and not those of the first."""
    request = settings.request
    if request.front_end == "spank":
        raise SdockerError(f"{name} was started by srun's options", f"use those again: srun --container-name={name}")
    mounts = tuple(mount for mount in request.mounts if mount.origin == "user")
    request = replace(request, task=observe.task(host), mounts=mounts, detach=detach)
    request = replace(request, name=name, reuse="start", only_creates=False)
    return for_this_task(Settings(request, settings.process), host)


class Backend(Protocol):
    mode: str

    def gpus(self, task: TaskView) -> Selection: ...
    def first_node(self) -> str: ...
    def plan(self, request: RunRequest) -> Description: ...
    def start(
        self,
        opened: sources.Opened,
        variables: Mapping[str, str],
        process: Process,
        ports: tuple[Port, ...],
    ) -> tuple[list[int], Started]: ...


def _direct(user: User | None) -> Backend:
    from ..direct.backend import Direct

    return Direct(user or User())


def backend(user: User | None = None, need: client.Need = "any") -> Backend:
    """Returns the job's keeper. Docker runs the image itself only if the user asks, or can have no user namespace."""
    mode = os.environ.get("SDOCKER_MODE") or "auto"
    if mode not in ("auto", "site", "direct"):
        raise SdockerError(f"SDOCKER_MODE={mode} is not a mode", "use direct, or unset it")
    if mode == "direct":
        docker = config.read().docker.socket
        if os.path.exists(docker) and not os.access(docker, os.W_OK):
            raise SdockerError(f"direct mode needs access to {docker}, which you don't have", "unset SDOCKER_MODE")
        return _direct(user)
    try:
        return client.Keeper(user, need)
    except NoNamespaces as error:
        if mode != "auto" or not os.access(config.read().docker.socket, os.W_OK):
            raise
        tell(f"using direct mode, as we {error.message}")
        return _direct(user)


def become_client(
    fds: Sequence[int], spec: bytes, options: str, afterwards: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> NoReturn:
    """Replaces Python with the shim, so that next to nothing stays resident for each rank.

    `fds` has the socket to the monitor, and the task's line if the shim is to start that monitor.
    """
    spec_fd = shim_protocol.as_file(spec)
    for fd in (*fds, spec_fd):
        os.set_inheritable(fd, True)
    monitor, line, *_ = *fds, -1
    signals.restore()
    os.execve(
        launcher.PROGRAM, ["sdocker", "client", *map(str, (monitor, line, spec_fd)), options, *afterwards], env or {}
    )


def variables_for_exec(command: commands.Command, plan: Description) -> dict[str, str]:
    zone = {name: value for name, value in command.defaults.items() if name.startswith("TZ")}
    return command.env if "TZ" in plan.image.env else zone | command.env


def accept_plan(run: ContainerSpec, plan: Description) -> None:
    """Shows the plan's warnings, and raises if there is no command to run."""
    for warning in plan.warnings:
        tell(f"warning: {warning}")
    commands.argv(run.command, plan)


def opened_sources(run: ContainerSpec, plan: Description) -> contextlib.AbstractContextManager[sources.Opened]:
    return sources.opened(() if plan.joins else plan.mounts, run.process.creatable)


def _ask_node(run: ContainerSpec, node: Backend | None = None) -> tuple[list[int], Started, Description]:
    node = node or backend(User(run.request.quiet), client.need_of(run.request))
    plan = node.plan(run.request)
    accept_plan(run, plan)
    listeners = _listen(run.request, plan)
    with opened_sources(run, plan) as opened:
        fds, started = node.start(opened, variables_for_exec(run.command, plan), run.process, tuple(listeners))
    for port, listener in listeners.items():
        with listener:
            _tell_monitor(fds[0], shim_protocol.PORT, port.inside, listener.fileno())
    for warning in started.warnings:
        tell(f"warning: {warning}")
    if node.mode == "direct" and plan.root:
        _tell_monitor(fds[0], shim_protocol.ROOT)
    if node.mode == "direct" and front_ends.is_sandbox(plan.front_end):
        _tell_monitor(fds[0], shim_protocol.SANDBOX, ids=privileges.as_bits(plan.capabilities))
    return fds, started, plan


def _tell_monitor(monitor: int, kind: int, value: int = 0, fd: int | None = None, ids: Sequence[int] = ()) -> None:
    """If the container has ended, the shim's client reports that."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(monitor)) as connection:
        # The monitor may not have started yet, and hundreds of ports wait for it.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
        shim_protocol.say(connection, kind, value, fd, ids)


@contextlib.contextmanager
def _cidfile(path: str) -> Iterator[Callable[[str], object]]:
    """Claimed first, as in Docker, and removed again if no container comes of it."""
    if not path:
        yield lambda _: None
        return
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except OSError as error:
        raise SdockerError(f"can't create --cidfile {path}: {error.strerror}", "name a file that is new") from None
    try:
        yield lambda text: os.write(fd, text.encode())
    except BaseException:
        os.unlink(path)
        raise
    finally:
        os.close(fd)


def shim_options(run: ContainerSpec, plan: Description, is_served: bool = False) -> str:
    """Returns the options of the shim's client, which launcher/client.c explains."""
    if run.request.detach:
        wanted = {"d": True, "t": run.process.tty, "r": plan.front_end == "docker"}
    elif is_served:
        wanted = {"s": True, "t": run.process.tty}
    else:
        wanted = {
            "t": observe.terminal_wanted(run.process.tty),
            "a": conf.is_on("cgroup.conf", "SignalChildrenProcesses"),
            "l": plan.log_driver != "none",
        }
    limits = (f",{number}={soft % 2**64}:{hard % 2**64}" for number, soft, hard in run.process.ulimits)
    return "".join([*(letter for letter in wanted if wanted[letter]), *limits])


def _spawn_client(fds: Sequence[int], spec: bytes, options: str, stdio: tuple[int, int, int]) -> int:
    """As `become_client`, but with a child, whose pid it returns. It closes `fds`."""
    monitor, line, *_ = *fds, -1
    spec_fd = shim_protocol.as_file(spec)
    try:
        return launcher.spawn_client(monitor, line, spec_fd, options, stdio)
    finally:
        protocol.close_all([*fds, spec_fd])


def _detach(fds: Sequence[int], spec: bytes, options: str) -> None:
    """Returns once the command runs. If it can't, the shim has said why, and we end."""
    if (child := os.fork()) == 0:
        become_client(fds, spec, options)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        sys.exit(status if status > 0 else EXIT_FAILED)


def withhold(streams: Sequence[int]) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for stream in streams:
        os.dup2(null, stream)
    if null in streams:
        os.set_inheritable(null, True)
    else:
        os.close(null)


def _listen(request: RunRequest, plan: Description) -> dict[Port, socket.socket]:
    wanted = networks.ports(request, plan.image)
    if request.only_creates or not wanted:
        return {}
    from . import ports

    return ports.listen(wanted)


def with_rank_zero(run: ContainerSpec, host: Mapping[str, str]) -> ContainerSpec:
    """MASTER_ADDR is where rank 0 runs. That is the first of the listed nodes, unless Slurm or mpirun was told else."""
    defaults = run.command.defaults
    if "MASTER_ADDR" not in defaults or "MASTER_ADDR" in host or "MASTER_ADDR" in run.command.env:
        return run
    if ranks.has_own_order(host):
        try:
            defaults = defaults | {"MASTER_ADDR": backend().first_node()}
        except SdockerError as error:
            tell(f"warning: MASTER_ADDR may not be rank 0's node, so set it yourself: {error.message}")
    elif ranks.is_first_of_mpirun(host) and (own := conf.node_name()) != defaults["MASTER_ADDR"]:
        tell(f"warning: rank 0 runs on {own}, which the other ranks can't know; if you need MASTER_ADDR, set it")
    return replace(run, command=replace(run.command, defaults=defaults))


def needs_the_task(run: ContainerSpec) -> bool:
    """Whether it takes more of the task's own process than to become the shim's client."""
    request = run.request
    # /dev/fd and /proc/self lead elsewhere for each process.
    sources = [mount.source for mount in request.mounts if mount.kind == "bind" and mount.source != "/dev/shm"]
    stays: tuple[object, ...] = (request.metadata.ports, request.outside_commands, request.dry_run)
    stays += (run.afterwards, request.networking.publishes_all)
    stays += (run.process.ulimits, run.process.cpuset, run.cidfile, run.withheld)
    return any(stays) or any(is_within(path, "/dev", "/proc") for path in sources)


def shim_spec(run: ContainerSpec, started: Started, plan: Description, host: Mapping[str, str]) -> bytes:
    command = replace(run.command, env=started.variables | run.command.env)
    argv = commands.argv(command, plan)
    env = commands.environment(command, plan, host)
    argv, env = commands.with_scripts(command, plan, argv, env)
    return shim_protocol.spec(argv, env, plan.workdir, status=front_ends.DEFAULTS[run.request.front_end].status)


def spawn(run: ContainerSpec, host: Mapping[str, str], node: Backend, stdio: tuple[int, int, int]) -> int:
    """Starts the command for a server, which stays as it is. Returns the pid of the shim's client, its child."""
    fds, started, plan = _ask_node(run, node)
    chosen = [cpu for cpu in started.cpus if cpu in run.process.cpuset or not run.process.cpuset]
    # A child gets the CPUs of the thread that starts it, and these calls are about that thread alone.
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, chosen or run.process.cpuset[: len(started.cpus) or None] or own)
    try:
        return _spawn_client(fds, shim_spec(run, started, plan, host), shim_options(run, plan, is_served=True), stdio)
    finally:
        os.sched_setaffinity(0, own)


def create(run: ContainerSpec, node: Backend | None = None) -> str:
    """Returns the ID of a new container that waits for its start."""
    with _cidfile(run.cidfile) as write_id:
        started = _ask_node(run, node)[1]
        write_id(started.id)
    return started.id


def start(run: ContainerSpec, host: Mapping[str, str], node: Backend | None = None) -> str:
    """This process becomes the command's stand-in. Only for a detached command does it return, with the ID."""
    run = with_rank_zero(run, host)
    if run.process.cpuset:
        os.sched_setaffinity(0, run.process.cpuset)
    with _cidfile(run.cidfile) as write_id:
        fds, started, plan = _ask_node(run, node)
        write_id(started.id)
    command = replace(run.command, env=started.variables | run.command.env)
    env = commands.environment(command, plan, host)
    if plan.outside_commands and not run.request.detach:
        from . import agent

        env["SDOCKER_AGENT"] = agent.new_address()
        directory = run.request.task.directory or "/"
        agent.start(agent.Agent(host, env, command.env, plan.mounts, directory, run.remote_shell))
    # The shim passes its own affinity on.
    if started.cpus:
        os.sched_setaffinity(0, started.cpus)
    argv, env = commands.with_scripts(command, plan, commands.argv(command, plan), env)
    spec = shim_protocol.spec(argv, env, plan.workdir, run.files, front_ends.DEFAULTS[run.request.front_end].status)
    if run.request.detach:
        _detach(fds, spec, shim_options(run, plan))
        return started.id
    withhold(run.withheld)
    if run.afterwards:
        become_client(fds, spec, shim_options(run, plan), run.afterwards(plan, started), host)
    become_client(fds, spec, shim_options(run, plan))
