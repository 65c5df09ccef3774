"""with-docker, compose and engine: the job's own Docker."""

import contextlib
import functools
import json
import os
import shutil
import sys
from typing import TYPE_CHECKING

import click

from ...common.errors import NeedsAdmin, SdockerError, tell
from ...devices import observe
from ...plan import references
from . import output
from .backends import Command, library
from .images import several

if TYPE_CHECKING:
    from ...engine.engine import Engine
    from ...engine.images import Exchange


def _engine() -> "Engine":
    from ...engine.engine import Engine

    return Engine()


def _exchange() -> "Exchange":
    from ...engine.images import Exchange

    return Exchange(_engine().start().stop_with_job(), library())


def _put(exchange: "Exchange", name: str) -> None:
    side = exchange.newer(name)
    if side == "engine":
        tell(f"the job's Docker keeps its own {name}, which is the newest")
    elif side != "same":
        exchange.put(name)


def _get(exchange: "Exchange", name: str) -> None:
    is_stored = not references.is_id(name) and exchange.library.find(name)
    side = exchange.newer(name) if is_stored else "engine"
    if side == "library" and exchange.in_engine(name):
        hint = "to keep both, give the engine's another name with `sdocker with-docker docker tag`"
        raise SdockerError(f"the {name} in your store is newer than the one in the job's Docker", hint)
    if side != "same":
        exchange.get(name)


@click.command("with-docker", context_settings={"allow_interspersed_args": False})
@click.option("--image", "images", multiple=True, metavar="IMAGE", help="Copy this image of yours into it first.")
@click.argument("command", nargs=-1, required=True)
def with_docker(command: tuple[str, ...], images: tuple[str, ...]) -> None:
    """Run a command with a Docker of the job's own.

    It gets DOCKER_HOST and the real `docker`.
    """
    exchange = _exchange()
    for name in images:
        _put(exchange, name)
    exchange.refresh()
    exchange.engine.execute(command)


@click.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}, add_help_option=False
)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def compose(words: tuple[str, ...]) -> None:
    """Run Docker Compose in the job's own Docker.

    It takes all of Compose's commands and options. `sdocker compose help` lists them.
    """
    from ...engine.compose import Compose, Line

    if words in (("--help",), ("-h",)):
        click.echo(click.get_current_context().get_help())
        return
    if words == ("help",):
        words = ("--help",)
    line = Line.of(words)
    try:
        exchange = _exchange()
    except NeedsAdmin as error:
        error.hint = f"`sdocker as-docker docker compose` needs no admin; or, {error.hint}"
        raise
    if exchange.engine.call("compose", "version", capture_output=True).returncode:
        raise SdockerError("Docker Compose is not installed on this node", "for an admin: install docker-compose")
    if line.command == "up" and {"-d", "--detach", "--wait"} & {*words} and observe.is_whole_job(os.environ):
        tell("warning: the containers end with this job, which is now; use -d in salloc or a batch script")
    Compose(exchange, line).run()


@click.command(cls=Command)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(as_json: bool) -> None:
    """Say whether it runs. Exits with 1 if not."""
    engine = _engine()
    is_running = engine.answers()
    host = f"unix://{engine.socket}"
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
    sys.exit(not output.for_each(images, functools.partial(_put, _exchange())))


@click.command(cls=Command)
@several
def get(images: tuple[str, ...]) -> None:
    """Copy images from it into your store."""
    sys.exit(not output.for_each(images, functools.partial(_get, _exchange())))
