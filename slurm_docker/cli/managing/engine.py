"""with-docker, compose and engine: the job's own Docker."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ...client import observe
from ...common.errors import SdockerError, tell
from . import output
from .images import several
from .requests import Command, container_keeper, library

if TYPE_CHECKING:
    from ...jobengine.engine import Engine
    from ...jobengine.images import Exchange

# Compose's own options that take a value, and its commands that start containers or build.
WITH_VALUES = (
    "-f",
    "--file",
    "-p",
    "--project-name",
    "--profile",
    "--env-file",
    "--project-directory",
    "--ansi",
    "--progress",
    "--parallel",
)
NEEDING_IMAGES = ("up", "run", "create", "build", "watch")


def _engine() -> "Engine":
    from ...jobengine.engine import Engine

    container_keeper()
    return Engine()


def _exchange() -> "Exchange":
    from ...jobengine.images import Exchange

    return Exchange(_engine().start(), library())


@click.command("with-docker", context_settings={"allow_interspersed_args": False})
@click.option("--image", "images", multiple=True, metavar="IMAGE", help="Copy this image of yours into it first.")
@click.argument("command", nargs=-1, required=True)
def with_docker(command: tuple[str, ...], images: tuple[str, ...]) -> None:
    """Run a command with a Docker of the job's own.

    It gets DOCKER_HOST and the real `docker`.
    """
    for name in images:
        _exchange().put(name)
    _engine().start().execute(command)


def split_compose(words: Sequence[str]) -> tuple[Sequence[str], str]:
    """The options before Compose's command, and that command."""
    index = 0
    while index < len(words) and words[index].startswith("-"):
        index += 2 if words[index] in WITH_VALUES else 1
    return words[:index], "".join(words[index : index + 1])


@click.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}, add_help_option=False
)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def compose(words: tuple[str, ...]) -> None:
    """Run Docker Compose in the job's own Docker.

    It takes all of Compose's commands and options. `sdocker compose help` lists them.
    """
    from ...jobengine import images

    if words in (("--help",), ("-h",)):
        click.echo(click.get_current_context().get_help())
        return
    words = ("--help",) if words == ("help",) else words
    exchange, (options, command) = _exchange(), split_compose(words)
    engine = exchange.engine
    if engine.call("compose", "version", capture_output=True).returncode:
        raise SdockerError("Docker Compose is not installed on this node", "for an admin: install docker-compose")
    # Compose itself reports a file that it can't read. One on stdin can be read only once.
    is_read = command in NEEDING_IMAGES and "-" not in options
    project = (is_read and engine.ask("compose", *options, "config", "--format=json")) or {}
    for name in exchange.known(images.of_compose(project)):
        exchange.put(name)
    if command == "build":
        # As with `sdocker build`, the result must not go with the job.
        status = engine.call("compose", *words).returncode
        for name in filter(exchange.has, () if status else images.built_by_compose(project)):
            exchange.get(name)
        sys.exit(status)
    if command == "up" and {"-d", "--detach", "--wait"} & {*words} and observe.is_whole_job(os.environ):
        tell("warning: the containers end with this job, which is now; use -d in salloc or a batch script")
    engine.execute([engine.docker, "compose", *words])


@click.command(cls=Command)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(as_json: bool) -> None:
    """Say whether it runs. Exits with 1 if not."""
    engine = _engine()
    is_running, host = engine.answers(), f"unix://{engine.socket}"
    facts = {"version": 1, "running": is_running, "host": host, "directory": engine.places.data}
    text = f"running at {host}, with its data in {engine.places.data}" if is_running else "not running"
    click.echo(json.dumps(facts, indent=2) if as_json else text)
    sys.exit(not is_running)


@click.command(cls=Command)
def logs() -> None:
    """Print its own log."""
    with contextlib.suppress(FileNotFoundError), open(_engine().log, "rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)


@click.command(cls=Command)
def stop() -> None:
    """Stop it and its containers. The next use starts it again."""
    _engine().stop()


@click.command(cls=Command)
@several
def put(images: tuple[str, ...]) -> None:
    """Copy images that `run` knows into it."""
    sys.exit(not output.for_each(images, _exchange().put))


@click.command(cls=Command)
@several
def get(images: tuple[str, ...]) -> None:
    """Copy images from it into your store."""
    sys.exit(not output.for_each(images, _exchange().get))
