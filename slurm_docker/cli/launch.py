"""`sdocker launch`: a launcher runs in the image, and its `ssh` starts containers on the job's other nodes."""

import functools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ..common import signals
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.itself import SELF
from ..devices import observe
from ..mpi import launcher, ranks
from ..plan.model import SLURM_COMMANDS
from ..task.run import ContainerSpec
from ..wire.values import Mount
from . import flags, run
from .options import Flag, Options, parse

# How the launcher's ssh calls us on another node.
WORKER = Flag("--worker", "", "honoured", "")
# srun replaces the job's SLURM_TASKS_PER_NODE with its step's.
JOB_LAYOUT = "SDOCKER_JOB_TASKS_PER_NODE"
ONLY_FOR_THE_LAUNCHER = (
    "--slots",
    "--workers",
    "--worker-run",
    "--entrypoint",
    "--tty",
    "--name",
    "--cidfile",
    "--publish",
)


def _common(options: Options, arguments: Sequence[str], host: Mapping[str, str]) -> ContainerSpec:
    """Ranks that one launcher starts in several containers must still reach each other's memory."""
    wanted = run.build(options, arguments, host, (), "sdocker")
    request = wanted.request
    ipc, pid = ("shared" if sharing == "auto" else sharing for sharing in (request.ipc, request.pid))
    if request.detach:
        raise SdockerError("`sdocker launch` can't detach", "run it in the background, with &")
    # The ranks' PMIx server is the launcher's, inside.
    variables = {name: value for name, value in request.task.variables.items() if name != "PMIX_NAMESPACE"}
    request = replace(
        request,
        metadata=replace(request.metadata, remove=True),
        ipc=ipc,
        pid=pid,
        task=replace(request.task, launch="", rank="", variables=variables),
    )
    zone = {name: value for name, value in wanted.command.defaults.items() if name.startswith("TZ")}
    return replace(wanted, request=request, command=replace(wanted.command, defaults=zone, hidden=launcher.HIDDEN))


def _worker(options: Options, arguments: Sequence[str], host: Mapping[str, str]) -> ContainerSpec:
    wanted = _common(options, arguments, host)
    return replace(wanted, command=replace(wanted.command, entrypoint=""))


def _worker_words(options: Options, image: str) -> list[str]:
    if "--worker-run" not in options:
        same = {name: values for name, values in options.items() if name not in ONLY_FOR_THE_LAUNCHER}
        return [*(f"{name}={value}" for name, values in same.items() for value in values), image]
    try:
        words = shlex.split(options.last("--worker-run"))
    except ValueError as error:
        raise SdockerError(f"--worker-run: {error}", "quote it as for a shell") from None
    if len(parse(flags.RUN, words, "run")[1]) != 1:
        raise SdockerError("--worker-run takes flags and an image, and no command", "write --worker-run '-e A=1 IMAGE'")
    return words


def _move_into_the_job(first: launcher.Host, words: Sequence[str], host: Mapping[str, str]) -> NoReturn:
    """salloc's shell may be on a login node."""
    srun, env = launcher.on_node(first, host)
    env[JOB_LAYOUT] = host["SLURM_TASKS_PER_NODE"]
    signals.execute([*srun, *SELF, "launch", *words], env, "put Slurm's commands on your PATH")


def _launcher(options: Options, arguments: Sequence[str], words: Sequence[str], host: dict[str, str]) -> ContainerSpec:
    slots = options.last("--slots", "1")
    workers = options.last("--workers")
    if not re.fullmatch(r"[1-9][0-9]{0,4}", slots):
        raise SdockerError(f"--slots {slots}: not a positive number", "give the ranks for each of the job's tasks")
    if not re.fullmatch(r"([a-z0-9][a-z0-9-]{0,99})?", workers):
        raise SdockerError(
            f"--workers {workers}: not the start of a host's name", "use lower-case letters, digits and -"
        )
    own = ranks.rank(host)
    if own and own.size != "1":
        raise SdockerError(
            f"`sdocker launch` was started {own.size} times", "leave srun out: it starts the tasks itself"
        )
    job = {**host}
    if JOB_LAYOUT in host:
        job["SLURM_TASKS_PER_NODE"] = host[JOB_LAYOUT]
    hosts = launcher.hosts(job, int(slots), workers)
    wanted = _common(options, arguments, host)
    worker_words = _worker_words(options, arguments[0])
    if "--worker-run" in options and not workers:
        raise SdockerError("--worker-run would not hold for the ranks on the launcher's node", "add --workers NAME")
    if "SLURMD_NODENAME" not in host:
        _move_into_the_job(hosts[0], words, host)
    request = wanted.request
    command = wanted.command
    defaults = launcher.variables(host, hosts) | ranks.without_docker_bridges(host | command.env, arguments)
    return replace(
        wanted,
        request=replace(
            request,
            outside_commands=(*SLURM_COMMANDS, "ssh"),
            mounts=(*request.mounts, Mount("tmpfs", launcher.DIRECTORY)),
        ),
        command=replace(command, defaults=command.defaults | defaults),
        files=launcher.files(hosts),
        remote_shell=functools.partial(launcher.remote_shell, hosts, worker_words),
    )


def main(words: Sequence[str]) -> None:
    options, arguments = parse([*flags.LAUNCH, *flags.RUN, WORKER], words, "launch")
    run.show_help(options, "launch")
    host = observe.environment()
    wanted = _worker(options, arguments, host) if options.on("--worker") else _launcher(options, arguments, words, host)
    run.carry_out(wanted, options, host)
