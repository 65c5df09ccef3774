"""inspect, version and info, which are about no one kind of thing."""

import contextlib
import os

import click

from ... import __version__
from ...api import system, views
from ...api.system import API_VERSION, DOCKER_VERSION, STORAGE_DRIVER
from ...common.errors import NotFound, SdockerError
from . import containers, kept, output, template
from .backends import Command, leave_to_docker_in_direct_mode, library


@click.command(cls=Command)
@output.inspect_option
@click.option("--type", "kind", type=click.Choice(["container", "image"]), help="Look only among these.")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
def inspect(names: tuple[str, ...], form: str | None, kind: str | None) -> None:
    """Describe containers or images."""
    known = library()

    def describe(name: str) -> object:
        if kind != "image" and (found := kept.described(name)):
            return views.inspection(found)
        if kind == "container":
            return views.inspection(containers.find(name))
        if not kind and "SLURM_JOB_ID" in os.environ:
            # In salloc's shell on a login node, there are images but no containers.
            with contextlib.suppress(SdockerError):
                return views.inspection(containers.find(name))
        try:
            return known.inspect(name)
        except NotFound as error:
            raise NotFound(f"No such {kind or 'object'}: {name}", error.hint) from None

    output.inspected(names, form, describe)


def _show(form: str | None, facts: object, text: str) -> None:
    click.echo(template.render("{{json .}}" if form == "json" else form, facts) if form else text)


@click.command(cls=Command)
@output.inspect_option
def version(form: str | None) -> None:
    """Show the version of sdocker, and the one it gives as Docker."""
    leave_to_docker_in_direct_mode()
    server = system.version_facts() | {"Driver": STORAGE_DRIVER}
    text = f"Client: sdocker\n Version:     {__version__}\n\nServer: sdocker, in place of Docker"
    text += f"\n Version:     {DOCKER_VERSION}\n API version: {API_VERSION}"
    _show(form, {"Client": {"Version": __version__}, "Server": server}, text)


@click.command(cls=Command)
@output.inspect_option
def info(form: str | None) -> None:
    """Describe this node as Docker would."""
    leave_to_docker_in_direct_mode()
    facts = system.node_facts()
    text = f"Client: sdocker {__version__}\n\nServer:\n Server Version: {DOCKER_VERSION}"
    _show(form, facts, f"{text}\n Storage Driver: {STORAGE_DRIVER}\n Name: {facts['Name']}")
