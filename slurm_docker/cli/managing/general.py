"""inspect, version and info, which are about no one kind of thing."""

import contextlib
import os

import click

from ... import __version__
from ...common.errors import NotFound, SdockerError
from ...wire.operations import ReadVersion
from . import containers, output, template, views
from .requests import Command, image_keeper, library

format_option = click.option("--format", "-f", "form", metavar="TEMPLATE", help="A Go template, or `json`.")


@click.command(cls=Command)
@format_option
@click.option("--type", "kind", type=click.Choice(["container", "image"]), help="Look only among these.")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
def inspect(names: tuple[str, ...], form: str | None, kind: str | None) -> None:
    """Describe containers or images."""
    known = library()

    def describe(name: str) -> object:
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
@format_option
def version(form: str | None) -> None:
    """Show the versions of sdocker and of the node's Docker."""
    server = image_keeper().ask(ReadVersion())
    text = f"Client: sdocker\n Version:     {__version__}\n\nServer: Docker\n Version:     {server.version}"
    facts = {"Version": server.version, "ApiVersion": server.api_version, "Driver": server.storage_driver}
    _show(form, {"Client": {"Version": __version__}, "Server": facts}, f"{text}\n API version: {server.api_version}")


@click.command(cls=Command)
@format_option
def info(form: str | None) -> None:
    """Show that the node's Docker answers."""
    server = image_keeper().ask(ReadVersion())
    facts = {
        "Name": os.uname().nodename,
        "ServerVersion": server.version,
        "Driver": server.storage_driver,
        "OSType": "linux",
    }
    text = f"Client: sdocker {__version__}\n\nServer:\n Server Version: {server.version}"
    _show(form, facts, f"{text}\n Storage Driver: {server.storage_driver}\n Name: {facts['Name']}")
