"""ps, logs, wait, stop, kill, rm, stats and port."""

import contextlib
import json
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from ...api import views
from ...common import streams
from ...common.errors import NotFound, SdockerError
from ...common.units import parse_signal, since
from ...keeper.client import Keeper
from ...wire import operations as op
from . import kept, output
from .backends import Command, container_keeper, container_names

one = click.argument("container", shell_complete=container_names)
several = click.argument("containers", nargs=-1, required=True, metavar="CONTAINER...", shell_complete=container_names)
TITLES = {
    "ID": "CONTAINER ID",
    "Image": "IMAGE",
    "Command": "COMMAND",
    "CreatedAt": "CREATED AT",
    "RunningFor": "CREATED",
    "Status": "STATUS",
    "State": "STATE",
    "Ports": "PORTS",
    "Names": "NAMES",
    "Labels": "LABELS",
    "Mounts": "MOUNTS",
    "Networks": "NETWORKS",
}
STATS_TITLES = {
    "ID": "CONTAINER ID",
    "Container": "CONTAINER",
    "Name": "NAME",
    "CPUPerc": "CPU %",
    "MemUsage": "MEM USAGE / LIMIT",
    "MemPerc": "MEM %",
    "NetIO": "NET I/O",
    "BlockIO": "BLOCK I/O",
    "PIDs": "PIDS",
}


def _row(container: op.ContainerInfo, whole: bool) -> dict[str, Any]:
    line = views.command_line(container)
    created = views.seconds(container.created)
    return {
        "ID": container.id if whole else container.id[:12],
        "Image": views.image_name(container.plan.image.name),
        "Command": json.dumps(line if whole or len(line) <= 20 else f"{line[:19]}…", ensure_ascii=False),
        "CreatedAt": output.date(created),
        "RunningFor": f"{since(created)} ago",
        "Status": views.status(container),
        "State": container.state,
        "Ports": ", ".join(f"{views.address(port)}->{port.inside}/tcp" for port in container.ports),
        "Names": container.name,
        **output.label_fields(container.metadata.labels),
        "Mounts": ",".join(mount.volume or mount.source for mount in container.plan.mounts if mount.source),
        "Networks": ",".join(link.endpoint.network for link in container.links),
    }


def find(name: str) -> op.ContainerInfo:
    return kept.ask_about(name, op.InspectContainer(name))


@click.command(cls=Command)
@click.option("--all", "-a", "everything", is_flag=True, help="Ended ones too.")
@click.option("--quiet", "-q", is_flag=True, help="Only their IDs.")
@click.option("--latest", "-l", is_flag=True, help="Only the newest.")
@click.option("--last", "-n", type=int, default=-1, help="Only this many of the newest.")
@click.option("--no-trunc", is_flag=True, help="Cut nothing short.")
@output.filter_option
@output.format_option
def ps(
    everything: bool, quiet: bool, latest: bool, last: int, no_trunc: bool, filters: tuple[str, ...], form: str | None
) -> None:
    """List this job's containers on this node."""
    wanted = output.parse_filters(filters, views.FILTERS)
    if latest:
        last = 1
    found = kept.with_kept(ended_too=everything or last > 0 or "status" in wanted)
    rows = [_row(each, no_trunc) for each in found if views.matches(each, wanted)]
    if last > 0:
        rows = rows[:last]
    output.print_rows(rows, TITLES, "ID Image Command RunningFor Status Ports Names", form, quiet)


def _moment(text: str | None, flag: str) -> int:
    if not text:
        return 0
    if re.fullmatch(r"([0-9]{1,9}[hms])+", text):
        parts = re.findall(r"([0-9]+)(.)", text)
        return int(time.time()) - sum(int(count) * {"h": 3600, "m": 60, "s": 1}[unit] for count, unit in parts)
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
        return int(float(text))
    with contextlib.suppress(ValueError):
        return int(views.seconds(text.replace("Z", "+00:00")))
    raise SdockerError(f"{flag} {text}: not a time", "write 10m, or 2026-01-31T12:00:00")


@click.command(cls=Command)
@click.option("--follow", "-f", is_flag=True, help="Go on until the container ends.")
@click.option("--tail", "-n", default="all", metavar="N", help="Only this many lines from the end.")
@click.option("--timestamps", "-t", is_flag=True, help="Put the time before each line.")
@click.option("--since", metavar="TIME", help="Only from this time on: 10m, or a date.")
@click.option("--until", metavar="TIME", help="Only up to this time.")
@one
def logs(container: str, follow: bool, tail: str, timestamps: bool, since: str | None, until: str | None) -> None:
    """Print a detached container's output."""
    if not re.fullmatch(r"all|-?[0-9]{1,9}", tail):
        raise SdockerError(f"--tail {tail}: not a number of lines", "write 20, or all")
    times = _moment(since, "--since"), _moment(until, "--until")
    kept.ask_about(container, op.ReadLogs(container, follow, timestamps, int(tail.replace("all", "-1")), *times))


@click.command(cls=Command)
@several
def wait(containers: tuple[str, ...]) -> None:
    """Wait for containers to end, and print their exit statuses."""

    def print_status(name: str) -> None:
        try:
            click.echo(kept.ask_about(name, op.WaitContainer(name)))
        except NotFound:
            ended = kept.stopped(name)
            if not ended or ended.state != "exited":
                raise
            click.echo(ended.status)

    sys.exit(not output.for_each(containers, print_status))


def all_at_once(
    names: tuple[str, ...], request: Callable[[str], op.Operation[None]], missing_is_fine: bool = False
) -> None:
    def one_of_them(name: str) -> str:
        try:
            kept.ask(name, request(name))
        except NotFound:
            if missing_is_fine:
                return ""
            raise
        return f"{name}\n"

    with ThreadPoolExecutor(16) as pool:
        jobs = [pool.submit(one_of_them, name) for name in names]
        sys.exit(not output.for_each(jobs, lambda job: click.echo(job.result(), nl=False)))


def stop_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--signal", "-s", help="What to send first; TERM by default.")(command)
    note = "Seconds until it is killed; 10 by default."
    return click.option("--time", "--timeout", "-t", "seconds", type=click.IntRange(-1, 10**9), help=note)(command)


@click.command(cls=Command)
@stop_options
@several
def stop(containers: tuple[str, ...], seconds: int | None, signal: str | None) -> None:
    """Ask containers to end, and kill them if they don't."""
    number = parse_signal(signal, "--signal") if signal else None
    all_at_once(containers, lambda name: op.StopContainer(name, number, seconds))


@click.command(cls=Command)
@click.option("--signal", "-s", default="KILL", help="KILL by default.")
@several
def kill(containers: tuple[str, ...], signal: str) -> None:
    """Send a signal to containers' commands."""
    number = parse_signal(signal, "--signal")
    all_at_once(containers, lambda name: op.KillContainer(name, number))


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, help="Kill those that run, and pass over those that don't exist.")
@click.option("--volumes", "-v", is_flag=True, expose_value=False, help="A container's own volumes always go with it.")
@several
def rm(containers: tuple[str, ...], force: bool) -> None:
    """Remove containers."""
    all_at_once(containers, lambda name: op.RemoveContainer(name, force), missing_is_fine=force)


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, expose_value=False, help="It never asks.")
def prune() -> None:
    """Remove this job's ended containers."""
    found = container_keeper().containers(ended_too=True)
    ended = tuple(each.id for each in found if not (each.running or each.has_unsaved_files or kept.meant_by(each.id)))
    all_at_once(ended, lambda name: op.RemoveContainer(name, force=False), missing_is_fine=True)


def _stats_row(now: op.Usage, cpu_share: float, whole: bool, asked: tuple[str, ...]) -> dict[str, str]:
    container = now.container
    limit = views.memory_limit(container)
    names = (text for text in asked if text == container.name or container.id.startswith(text))
    return {
        "ID": container.id if whole else container.id[:12],
        "Container": next(names, container.id[:12]),
        "Name": container.name,
        "CPUPerc": f"{max(cpu_share, 0):.2%}",
        "MemUsage": f"{output.size(now.memory, True)} / {output.size(limit, True)}",
        "MemPerc": f"{now.memory / limit:.2%}",
        **dict.fromkeys(("NetIO", "BlockIO"), "--"),
        "PIDs": str(now.threads),
    }


@click.command(cls=Command)
@click.option("--all", "-a", "everything", is_flag=True, help="Ended ones too.")
@click.option("--no-stream", is_flag=True, help="Print once.")
@click.option("--no-trunc", is_flag=True, help="Cut nothing short.")
@output.format_option
@click.argument("containers", nargs=-1, metavar="[CONTAINER...]", shell_complete=container_names)
def stats(containers: tuple[str, ...], everything: bool, no_stream: bool, no_trunc: bool, form: str | None) -> None:
    """Show the CPU time and the memory that containers use."""

    def sample() -> tuple[float, dict[str, op.Usage]]:
        found = container_keeper().ask(op.ReadStats(containers, ended_too=everything))
        return time.monotonic(), {each.container.id: each for each in found}

    then, before = sample()
    while True:
        time.sleep(0.5)
        try:
            now, after = sample()
        except NotFound:
            return
        rows = []
        for key, usage in after.items():
            cpu_seconds = usage.cpu_seconds - before.get(key, usage).cpu_seconds
            rows.append(_stats_row(usage, cpu_seconds / (now - then), no_trunc, containers))
        if not no_stream:
            click.clear()
        output.print_rows(rows, STATS_TITLES, "ID Name CPUPerc MemUsage MemPerc NetIO BlockIO PIDs", form)
        if no_stream:
            return
        then, before = now, after


@click.command(cls=Command)
@one
@click.argument("inside", required=False, metavar="[PORT]")
def port(container: str, inside: str | None) -> None:
    """List a container's published ports."""
    found = find(container)
    ports = [each for each in found.ports if inside in (None, str(each.inside), f"{each.inside}/tcp")]
    if inside and not ports:
        raise SdockerError(f"{container} publishes no port {inside}", f"`sdocker port {container}` lists them")
    for each in ports:
        click.echo(views.address(each) if inside else f"{each.inside}/tcp -> {views.address(each)}")


@click.command("inspect", cls=Command)
@output.inspect_option
@several
def inspect(containers: tuple[str, ...], form: str | None) -> None:
    """Describe containers."""
    output.inspected(containers, form, lambda name: views.inspection(kept.described(name) or find(name)))


@click.command("save-container", cls=Command, hidden=True)
@one
@click.argument("path")
def save_container(container: str, path: str) -> None:
    """Write a container's files to a .sqsh. --container-save calls this."""
    from ...files.container import ContainerFiles
    from ...images import enroot_files

    try:
        plan = Keeper(need="step").ask(op.InspectContainer(container)).plan
        files = ContainerFiles(container, "save")
        enroot_files.write(path, streams.archive(files.members()), plan, lambda: files.opened.environment)
    except (SdockerError, OSError, EOFError) as error:
        raise SdockerError(f"can't save {path}: {error}", getattr(error, "hint", "") or "nothing was saved") from None
