"""start, restart, attach, pause, unpause, rename, top and diff."""

import os
import sys

import click

from ...api import processes
from ...common.errors import AlreadyRunning, SdockerError
from ...common.frozen import replace
from ...common.units import aligned, parse_signal
from ...devices import observe
from ...task import attachment, run
from ...wire import operations as op
from .. import guarded, is_docker
from . import kept, output
from .backends import Command, container_keeper
from .containers import all_at_once, find, one, several, stop_options

keys_option = click.option(
    "--detach-keys", "keys", default="ctrl-p,ctrl-q", help="What leaves a detached container's terminal."
)


def _next_start(name: str, detach: bool) -> run.ContainerSpec:
    if directory := kept.meant_by(name):
        from ..kept import next_start

        return next_start(directory, detach)
    found = find(name)
    assert found.settings
    return run.again(found.id, found.settings, observe.environment(), detach)


def _running(name: str) -> op.ContainerInfo | None:
    found = kept.in_this_job(name) if kept.meant_by(name) else find(name)
    return found if found and found.running else None


def _start_detached(name: str) -> None:
    """Starts it from a child, since a start changes its process's limits and CPUs."""

    def work() -> None:
        try:
            run.start(_next_start(name, detach=True), observe.environment())
        except AlreadyRunning:
            return

    found = _running(name)
    if found and found.state == "paused":
        raise SdockerError(f"container {name} is paused", f"use `sdocker unpause {name}`")
    if not found:
        if (child := os.fork()) == 0:
            guarded(work)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            raise SdockerError(f"failed to start {name}", "the cause is above")
    click.echo(name)


def _attach(found: op.ContainerInfo, stdin: bool, passes_signals: bool, keys: str) -> None:
    if found.state == "paused":
        raise SdockerError(f"container {found.name} is paused", f"`sdocker unpause {found.name}` first")
    assert found.settings
    has_terminal = found.settings.process.tty
    sys.exit(attachment.attach(found.id, has_terminal, stdin, passes_signals, attachment.parse_keys(keys)))


@click.command(cls=Command)
@click.option("--attach", "-a", "attaches", is_flag=True, help="Run it as this task, with this task's output.")
@click.option("--interactive", "-i", is_flag=True, help="The same, and give it this task's stdin too.")
@keys_option
@several
def start(containers: tuple[str, ...], attaches: bool, interactive: bool, keys: str) -> None:
    """Start containers that were created or have ended."""
    if not attaches and not interactive:
        sys.exit(not output.for_each(containers, _start_detached))
    if len(containers) > 1:
        raise SdockerError("only one container can be started with --attach", "start the others without it")
    if found := _running(containers[0]):
        _attach(found, interactive, True, keys)
    wanted = _next_start(containers[0], detach=False)
    if is_docker() and not (interactive and wanted.process.open_stdin):
        run.withhold([0])
        wanted = replace(wanted, process=replace(wanted.process, tty=False))
    run.start(wanted, observe.environment())


@click.command(cls=Command)
@stop_options
@several
def restart(containers: tuple[str, ...], seconds: int | None, signal: str | None) -> None:
    """Stop containers, and start them again in the background."""
    number = parse_signal(signal, "--signal") if signal else None

    def stop_and_start(name: str) -> None:
        # One that can't be started again is not stopped.
        if not kept.meant_by(name):
            _next_start(name, detach=True)
        kept.ask(name, op.StopContainer(name, number, seconds, restarts=True))
        _start_detached(name)

    sys.exit(not output.for_each(containers, stop_and_start))


@click.command(cls=Command)
@click.option("--no-stdin", is_flag=True, help="Only show its output.")
@click.option("--sig-proxy", type=bool, default=True, help="Pass this task's signals on, as by default.")
@keys_option
@one
def attach(container: str, no_stdin: bool, sig_proxy: bool, keys: str) -> None:
    """Connect this task's stdio to a detached container."""
    found = find(container)
    if not found.running:
        raise SdockerError(f"container {container} is not running", f"use `sdocker start -ai {container}`")
    _attach(found, not no_stdin, sig_proxy, keys)


@click.command(cls=Command)
@several
def pause(containers: tuple[str, ...]) -> None:
    """Hold containers' processes still."""
    all_at_once(containers, lambda name: op.PauseContainer(name, paused=True))


@click.command(cls=Command)
@several
def unpause(containers: tuple[str, ...]) -> None:
    """Let paused containers go on."""
    all_at_once(containers, lambda name: op.PauseContainer(name, paused=False))


@click.command(cls=Command)
@one
@click.argument("name")
def rename(container: str, name: str) -> None:
    """Give a container another name."""
    container_keeper().ask(op.RenameContainer(container, name))


@click.command(cls=Command, context_settings={"allow_interspersed_args": False})
@one
@click.argument("words", nargs=-1, metavar="[OPTIONS OF PS...]")
def top(container: str, words: tuple[str, ...]) -> None:
    """List a container's processes, as the node's ps shows them."""
    pids = kept.ask_about(container, op.ListProcesses(container))
    titles, rows = processes.table(pids, words)
    click.echo(aligned([titles, *rows], gap=3, least_width=20), nl=False)


@click.command(cls=Command)
@one
def diff(container: str) -> None:
    """List the files that a container has changed."""
    from ...files.container import ContainerFiles

    for kind, path in ContainerFiles(find(container).id, "read").differences():
        click.echo(os.fsencode(f"{kind} /{path}"))
