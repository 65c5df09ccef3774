"""The click side of the command line: help, and every command that is not on a task's start-up path."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import click

from .. import __version__
from ..api import system
from ..common.errors import SdockerError, suggest, tell
from ..devices import observe
from ..task.run import backend
from ..wire import addresses
from . import admin, flags, is_docker, shell, submit
from .docker_commands import (
    backends,
    build,
    containers,
    engine,
    general,
    images,
    lifecycle,
    logins,
    networks,
    transfer,
    volumes,
)
from .dry_run import describe_gpu
from .options import Flag

# Docker's commands that sdocker lacks, with what to do instead.
ABSENT = {
    "buildx": "use `sdocker build`",
    "builder": "`sdocker image prune --all` removes the cache of builds",
    "prune": "use `sdocker image prune` or `sdocker container prune`",
}


class Group(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-") and not ctx.resilient_parsing:
            hint = ABSENT.get(args[0]) or suggest(args[0], [*self.commands], f"`{ctx.command_path} --help` lists them")
            raise SdockerError(f"there is no command {args[0]}", hint)
        return super().resolve_command(ctx, args)


@click.group(cls=Group, context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "--version", "-v", prog_name="sdocker")
def sdocker() -> None:
    """Run Docker containers under Slurm, with only the GPUs, CPUs and memory that Slurm gave the task.

    \b
    srun --gres=gpu:1 sdocker run IMAGE COMMAND
    """


def _like_docker_run(name: str, table: Sequence[Flag], summary: str) -> click.Command:
    """Makes a command that serves only help and completion: cli/options.py reads the real command line."""
    options = [
        click.Option(flag.names.split(), is_flag=not flag.value, metavar=flag.value or None, help=flag.note)
        for flag in table
        if flag.treatment != "refused" and flag.name != "--help"
    ]
    first, known = ("container", backends.container_names) if name == "exec" else ("image", backends.image_names)
    arguments = [click.Argument([first], shell_complete=known), click.Argument(["command"], nargs=-1)]
    return click.Command(
        name, help=f"{summary} All that follows {first.upper()} is the command's.", params=[*options, *arguments]
    )


ON_CONTAINERS = [
    _like_docker_run("run", flags.RUN, "Run a command in a container, as this task."),
    _like_docker_run("create", flags.RUN, "Make a container that waits for `start`."),
    *(lifecycle.start, lifecycle.restart, lifecycle.attach),
    *(lifecycle.pause, lifecycle.unpause, lifecycle.rename, lifecycle.top, lifecycle.diff),
    _like_docker_run("exec", flags.EXEC, "Run a command in a running container, as this task."),
    *(containers.ps, containers.logs, containers.wait, containers.stop, containers.kill, containers.rm),
    *(containers.stats, containers.port, transfer.copy, transfer.commit, transfer.export),
]
ON_IMAGES = [images.pull, images.rmi, images.tag, images.history, build.build]
ON_IMAGES += [transfer.load, transfer.save, images.push, transfer.import_files]
container = Group(
    "container", [*ON_CONTAINERS, containers.inspect, containers.prune], help="The commands on containers."
)
container.commands["ls"] = containers.ps
image = Group("image", [*ON_IMAGES, images.inspect, images.prune], help="The commands on images.")
image.commands.update(ls=images.ls, rm=images.rmi)
volume = Group("volume", volumes.COMMANDS, help="Directories that containers mount by name, in any job.")
network = Group("network", networks.COMMANDS, help="The networks of this job's containers on this node.")
for group in (container, image, volume, network):
    group.commands.update(list=group.commands["ls"], remove=group.commands["rm"])

for command in (
    *ON_CONTAINERS,
    *ON_IMAGES,
    Group("system", [images.df], help="The space that your images take."),
    *(container, image, volume, network),
    *(images.ls, containers.save_container, logins.login, logins.logout),
    *(general.inspect, general.version, general.info, shell.as_docker, shell.as_apptainer, shell.api, shell.completion),
    _like_docker_run(
        "launch",
        flags.LAUNCH + flags.RUN,
        "Run mpirun or its like in containers on the job's nodes.",
    ),
    *(engine.with_docker, engine.compose),
    Group("engine", [engine.status, engine.logs, engine.stop, engine.put, engine.get], help="The job's own Docker."),
    submit.submit,
    admin.admin,
    admin.doctor,
):
    sdocker.add_command(command)


@sdocker.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def gpus(as_json: bool) -> None:
    """List this task's GPUs."""
    selection = backend().gpus(observe.task(observe.environment()))
    for warning in selection.warnings:
        tell(f"warning: {warning}")
    if as_json:
        click.echo(json.dumps({"version": 1, "gpus": [describe_gpu(gpu) for gpu in selection.gpus]}, indent=2))
    elif not selection.gpus:
        tell("this task has no GPUs; ask Slurm for one with --gres=gpu:1")
    else:
        click.echo("INDEX  MINOR  PCI           UUID")
        for gpu in selection.gpus:
            index = "?" if gpu.slurm_index is None else gpu.slurm_index
            click.echo(f"{index:<5}  {gpu.minor:<5}  {gpu.pci}  {gpu.uuid}")


@sdocker.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
def unshare(command: tuple[str, ...]) -> None:
    """Run a command of the node's as root of your range of ids.

    It can read and remove the files that the range's ids own, as in: sdocker unshare rm -r data
    """
    from . import unshare as entering

    entering.run(command)


@sdocker.command(hidden=True)
@click.argument("job", type=int)
def keeper(job: int) -> None:
    """Be the job's keeper on this node. sdocker runs this in a step of its own."""
    from ..keeper import own

    own.start_here(job, addresses.JOB, is_whole_step=True)


@sdocker.command("save-kept", hidden=True)
@click.option("--last", type=bool)
@click.argument("directory")
@click.argument("pin")
def save_kept(directory: str, pin: str, last: bool) -> None:
    """Save a kept container's changes. The keeper runs this."""
    from ..files import kept_changes

    kept_changes.save(directory, pin, last)


def main(words: Sequence[str]) -> None:
    if is_docker() and words in (["--version"], ["-v"]):
        # Scripts look for these words.
        click.echo(f"Docker version {system.DOCKER_VERSION}, build sdocker-{__version__}")
        return
    try:
        if is_docker() and words[:1] == ["compose"]:
            shell.compose_as_docker(words[1:])
        status = sdocker.main(list(words) or ["--help"], prog_name="sdocker", standalone_mode=False)
    except click.Abort:
        sys.exit(1)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        called = context.command_path if context else "sdocker"
        raise SdockerError(" ".join(error.format_message().split()), f"see `{called} --help`") from None
    sys.exit(status if isinstance(status, int) else 0)
