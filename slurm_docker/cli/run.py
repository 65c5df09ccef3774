"""`sdocker run`: Docker's flags become a typed request."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from ..common.errors import SdockerError, tell
from ..common.frozen import replace
from ..common.units import check_platform, parse_signal, parse_size
from ..devices import observe
from ..images import files
from ..plan import requirements
from ..plan.front_ends import DEFAULTS
from ..plan.model import SLURM_COMMANDS
from ..rootfs import sources
from ..task import run
from ..wire.run import FrontEnd, GpuChoice, Process, RunRequest, Settings
from ..wire.values import LogDriver, Metadata, Mount
from . import flags, is_docker, mount_syntax, network_flags, own_defaults, resource_flags, values
from .options import Options, parse

PULLS = {when: when for when in ("missing", "always", "never")}
STREAMS = ("stdin", "stdout", "stderr")
NO_NEW_PRIVILEGES = ("no-new-privileges", "no-new-privileges=true", "no-new-privileges:true")
LOG_DRIVERS = {name: name for name in get_args(LogDriver)}


def _choice(options: Options, name: str, choices: Mapping[str, str], default: str) -> Any:
    value = options.last(name)
    if value and value not in choices:
        raise SdockerError(f"{name} {value} is not supported", f"leave it out, or use {' or '.join(choices)}")
    return choices.get(value, default)


def front_end() -> FrontEnd:
    return "docker" if is_docker() else "sdocker"


def variables(options: Options, host: Mapping[str, str]) -> dict[str, str]:
    env: dict[str, str] = {}
    for path in options.all("--env-file"):
        env |= values.env_file(path, host)
    for text in options.all("--env"):
        env |= values.variable(text, host)
    return env


def privileges(options: Options) -> tuple[str, ...]:
    """Returns the flags that ask for what no container gets."""
    asked = ["--privileged"] if options.on("--privileged") else []
    asked += [f"--cap-add={name}" for name in options.all("--cap-add")]
    for text in options.all("--security-opt"):
        key, value = [*re.split("[=:]", text, maxsplit=1), ""][:2]
        if value in ("unconfined", "disable", "false"):
            asked.append(f"--security-opt={text}")
        elif key != "no-new-privileges":
            raise SdockerError(f"--security-opt {text} is not supported", "the site's Docker sets the profiles")
    return tuple(asked)


def _check_accepted(options: Options) -> None:
    for name, known in (
        ("--runtime", ("nvidia", "amd", "runc")),
        ("--uts", ("host",)),
        ("--cgroupns", ("host",)),
        ("--userns", ("host",)),
        ("--restart", ("no",)),
        ("--sig-proxy", ("true",)),
    ):
        _choice(options, name, dict.fromkeys(known, ""), "")
    check_platform(options.last("--platform"))
    if options.last("--uts") and options.last("--hostname"):
        raise SdockerError("--hostname can't go with --uts host", "leave one out")


def _metadata(options: Options, arguments: Sequence[str], network: str) -> Metadata:
    labels: dict[str, str] = {}
    for path in options.all("--label-file"):
        labels |= values.env_file(path, {}, "--label-file")
    labels |= dict(text.partition("=")[::2] for text in options.all("--label"))
    if not re.fullmatch(r"-?[0-9]{1,9}", seconds := options.last("--stop-timeout", "10")):
        raise SdockerError(f"--stop-timeout {seconds}: not a number of seconds", "write 30, or -1 to wait for good")
    stop_signal = options.last("--stop-signal")
    return Metadata(
        arguments=values.shortened(arguments[1:]),
        entrypoint=options.last("--entrypoint")[:256] if "--entrypoint" in options else None,
        labels=labels,
        ports=network_flags.ports(options.all("--publish"), network),
        stop_signal=parse_signal(stop_signal, "--stop-signal") if stop_signal else 0,
        stop_seconds=int(seconds),
        remove=options.on("--rm"),
        health_check=values.health_check(options),
        log_size=values.log_size(options.all("--log-opt")),
    )


def _devices_and_gpus(
    options: Options, mounts: Sequence[Mount], env: Mapping[str, str]
) -> tuple[tuple[str, ...], tuple[GpuChoice, ...], tuple[str, ...]]:
    """Returns the devices, each narrowing of the task's GPUs, and the driver capabilities."""
    if len(set(options.all("--gpus"))) > 1:
        raise SdockerError("--gpus was given twice", "list the devices in one: --gpus device=0,1")
    # Scripts mount /dev/infiniband and its like to get those devices.
    as_devices = [mount.source for mount in mounts if mount_syntax.names_devices(mount)]
    devices, choices = resource_flags.devices([*options.all("--device"), *as_devices])
    choices += values.gpu_variables(env)
    capabilities = tuple(filter(None, env.get("NVIDIA_DRIVER_CAPABILITIES", "").split(",")))
    if "--gpus" in options:
        choice, more = values.gpus(options.last("--gpus"))
        choices = [choice, *choices]
        capabilities = capabilities + more
    return devices, tuple(choices), capabilities


def _withheld(options: Options) -> tuple[int, ...]:
    """Returns the streams that --attach leaves out."""
    attached = [text.lower() for text in options.all("--attach")]
    if unknown := {*attached} - {*STREAMS}:
        raise SdockerError(f"--attach {unknown.pop()}: there is no such stream", "write stdin, stdout or stderr")
    if attached and options.on("--detach"):
        raise SdockerError("--attach can't go with --detach", "leave one out")
    if not attached:
        return ()
    if options.on("--interactive"):
        attached.append("stdin")
    return tuple(number for number, name in enumerate(STREAMS) if name not in attached)


def _process(options: Options, arguments: Sequence[str], env: dict[str, str], volumes: Sequence[Mount]) -> Process:
    ulimits = dict(map(values.ulimit, options.all("--ulimit")))
    return Process(
        arguments=tuple(arguments[1:]),
        entrypoint=options.last("--entrypoint") if "--entrypoint" in options else None,
        env=env,
        tty=options.on("--tty"),
        open_stdin=options.on("--interactive"),
        stdin_once=options.on("--interactive") and not options.on("--detach"),
        ulimits=tuple((number, *limits) for number, limits in ulimits.items()),
        cpuset=resource_flags.cpuset(options.last("--cpuset-cpus")),
        creatable=tuple(mount.source for mount in volumes),
    )


def _log_driver(options: Options) -> Any:
    """Chooses whether a log is kept.

    A script for Docker may ask for the log of a container that has run in the foreground.
    """
    is_wanted = options.on("--detach") or "--log-opt" in options or _withheld(options) == (1, 2)
    is_wanted = is_wanted or (is_docker() and not options.on("--rm"))
    return _choice(options, "--log-driver", LOG_DRIVERS, "local" if is_wanted else "none")


def build(
    options: Options,
    arguments: Sequence[str],
    host: Mapping[str, str],
    words: Sequence[str],
    called: FrontEnd | None = None,
) -> run.ContainerSpec:
    if not arguments:
        raise SdockerError("no image was given", "write: sdocker run [FLAGS] IMAGE [COMMAND...]")
    if options.on("--keep"):
        raise SdockerError("--keep is only for run and create", "leave it out")
    _check_accepted(options)
    called = called or front_end()
    task = observe.task(host, words)
    env = variables(options, host)
    volumes = [mount_syntax.volume(text, task.directory) for text in options.all("--volume")]
    mounts = [*volumes, *(mount_syntax.long_form(text, task.directory) for text in options.all("--mount"))]
    mounts += map(mount_syntax.tmpfs, options.all("--tmpfs"))
    defaults = own_defaults.read()
    usual = own_defaults.mounts(defaults, mounts)
    configured = (*(mount.target for mount in usual), *(defaults.environment.keys() - env.keys()))
    mounts += usual
    env = defaults.environment | env
    devices, gpus, capabilities = _devices_and_gpus(options, mounts, env)
    network, networking = network_flags.read(options, usual=DEFAULTS[called].network)
    image = files.resolve(arguments[0])
    request = RunRequest(
        image=image.name,
        is_squashfs=image.is_squashfs,
        requirements=requirements.among({**host, **env}),
        task=task,
        pull=_choice(options, "--pull", PULLS, "missing"),
        quiet=options.on("--quiet"),
        mounts=tuple(filter(mount_syntax.has_effect, mounts)),
        volumes_from=tuple(options.all("--volumes-from")),
        gpus=gpus,
        driver_capabilities=capabilities,
        user=options.last("--user"),
        name=options.last("--name"),
        workdir=options.last("--workdir"),
        network=network,
        networking=networking,
        ipc=_choice(options, "--ipc", {"host": "host", "private": "private", "shareable": "private"}, "auto"),
        pid=_choice(options, "--pid", {"host": "host", "private": "private"}, "auto"),
        shm_size=parse_size(options.last("--shm-size", "0"), "--shm-size"),
        read_only=options.on("--read-only"),
        mount_directory=not options.on("--no-mount-cwd"),
        log_driver=_log_driver(options),
        outside_commands=SLURM_COMMANDS if options.on("--slurm-commands") else (),
        dry_run=options.on("--dry-run"),
        detach=options.on("--detach"),
        writable=options.on("--writable"),
        cpus=resource_flags.cpu_count(options.last("--cpus", "0")),
        memory=values.memory(options.last("--memory", "0")),
        pids_limit=values.pids_limit(options.last("--pids-limit", "0")),
        devices=devices,
        resources=resource_flags.resources(options.all("--generic-resource")),
        groups=tuple(options.all("--group-add")),
        privileges=privileges(options),
        dropped_capabilities=tuple(options.all("--cap-drop")),
        no_new_privileges=any(text in NO_NEW_PRIVILEGES for text in options.all("--security-opt")),
        hostname=os.uname().nodename if options.last("--uts") and called == "docker" else options.last("--hostname"),
        extra_hosts=tuple(map(values.extra_host, options.all("--add-host"))),
        metadata=_metadata(options, arguments, network),
        front_end=called,
    )
    wanted = run.for_this_task(Settings(request, _process(options, arguments, env, volumes)), host)
    return replace(wanted, cidfile=options.last("--cidfile"), withheld=_withheld(options), configured=configured)


def closes_stdin(options: Options) -> bool:
    """Whether the command gets no stdin.

    A script for Docker may count on it, as in `while read line; do docker run ...; done < list`.
    """
    if not is_docker() or options.on("--interactive"):
        return False
    return not options.on("--tty") or observe.terminal() == observe.NO_TERMINAL


def close_stdin_as_docker_does(options: Options) -> None:
    if closes_stdin(options):
        run.withhold([0])


def show_help(options: Options, command: str) -> None:
    if options.on("--help"):
        from . import commands

        commands.main([command, "--help"])


def carry_out(wanted: run.ContainerSpec, options: Options, host: Mapping[str, str]) -> None:
    if options.on("--json") and not options.on("--dry-run"):
        raise SdockerError("--json goes with --dry-run", "add --dry-run, or put --json after the image for the command")
    sources.check(wanted.request.mounts, wanted.process.creatable)
    if wanted.request.dry_run:
        from . import dry_run

        dry_run.show(wanted, host, options.on("--json"))
    elif wanted.request.only_creates:
        print(run.create(wanted))
    elif wanted.withheld == (1, 2):
        from ..task import attachment

        # With only stdin attached, Docker prints the ID and feeds a detached container.
        container = run.start(replace(wanted, request=replace(wanted.request, detach=True)), host)
        print(container, flush=True)
        attachment.feed(container)
    else:
        print(run.start(wanted, host))


def from_words(
    options: Options, arguments: Sequence[str], host: Mapping[str, str], words: Sequence[str]
) -> run.ContainerSpec:
    starts_ranks = any(word.rpartition("/")[2].startswith(("mpirun", "mpiexec")) for word in arguments[1:2])
    if starts_ranks and host.get("SLURM_JOB_NUM_NODES", "1") != "1" and not options.on("--slurm-commands"):
        tell(f"warning: {arguments[1]} can't reach the job's other nodes from here; `sdocker launch` can")
    wanted = build(options, arguments, host, words)
    if wanted.request.detach and observe.is_whole_job(host):
        tell("warning: the container ends with this job, which is now; use -d in salloc or a batch script")
    return wanted


def main(words: Sequence[str]) -> None:
    options, arguments = parse(flags.RUN, words, "run")
    show_help(options, "run")
    if options.on("--keep"):
        from . import kept

        kept.main(options, arguments, only_creates=False)
        return
    host = observe.environment()
    wanted = from_words(options, arguments, host, words)
    close_stdin_as_docker_does(options)
    carry_out(wanted, options, host)
