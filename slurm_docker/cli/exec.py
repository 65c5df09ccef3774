"""`sdocker exec`: a task of this step in a container that runs already."""

import sys
from collections.abc import Mapping, Sequence

from ..common.errors import NotFound, SdockerError, report
from ..devices import observe
from ..mpi import ranks
from ..plan.command import Command
from ..task import run as client
from ..wire.run import Process, RunRequest
from . import flags, run
from .options import Options, parse


def build(options: Options, arguments: Sequence[str], host: Mapping[str, str]) -> client.ContainerSpec:
    if len(arguments) < 2:
        raise SdockerError("exec needs a container and a command", "write: sdocker exec [FLAGS] CONTAINER COMMAND...")
    env = run.variables(options, host)
    request = RunRequest(
        image="",
        task=observe.task(host),
        name=arguments[0],
        reuse="guest",
        user=options.last("--user"),
        workdir=options.last("--workdir"),
        detach=options.on("--detach"),
        privileges=run.privileges(options),
        front_end=run.front_end(),
    )
    defaults = ranks.variables({**host, **env}, arguments)
    command = Command(tuple(arguments[1:]), "", env, defaults=defaults, tty=options.on("--tty"))
    return client.ContainerSpec(request, command, Process(tty=options.on("--tty")))


def main(words: Sequence[str]) -> None:
    options, arguments = parse(flags.EXEC, words, "exec")
    run.show_help(options, "exec")
    host = observe.environment()
    wanted = build(options, arguments, host)
    run.close_stdin_as_docker_does(options)
    try:
        client.start(wanted, host)
    except NotFound as error:
        from .docker_commands import kept

        report(kept.explain(error, arguments[0]))
        sys.exit(1)
