"""network create, ls, inspect, rm, prune, connect and disconnect."""

import datetime
import sys
from typing import Any

import click

from ...api import network_views
from ...common.errors import NotFound
from ...keeper.client import Keeper
from ...wire import networks as op
from ...wire.values import Endpoint
from . import output
from .backends import Command, completing, container_keeper, container_names

TITLES = {
    "ID": "NETWORK ID",
    "Name": "NAME",
    "Driver": "DRIVER",
    "Scope": "SCOPE",
    "IPv6": "IPV6",
    "Internal": "INTERNAL",
    "Labels": "LABELS",
    "CreatedAt": "CREATED AT",
}
known_names = completing(lambda: [each.name for each in Keeper().ask(op.ListNetworks())])
one = click.argument("network", shell_complete=known_names)
several = click.argument("networks", nargs=-1, required=True, metavar="NETWORK...", shell_complete=known_names)
its_container = click.argument("container", shell_complete=container_names)


@click.command(cls=Command)
@click.option("--internal", is_flag=True, help="Give it no way out.")
@click.option("--label", "labels", multiple=True, metavar="KEY[=VALUE]", help="Set a label.")
@click.option("--subnet", default="", metavar="CIDR", help="Its IPv4 addresses.")
@click.option("--gateway", default="", metavar="IP", help="The one of those that leads out.")
@click.option("--driver", "-d", type=click.Choice(["bridge"]), expose_value=False, help="There is only this one.")
@click.option("--attachable", is_flag=True, expose_value=False, help="Every network is.")
@click.argument("name")
def create(name: str, internal: bool, labels: tuple[str, ...], subnet: str, gateway: str) -> None:
    """Make a network for this job's containers on this node."""
    request = op.CreateNetwork(name, internal, dict(text.partition("=")[::2] for text in labels), subnet, gateway)
    click.echo(container_keeper("lasting").ask(request).id)


def _listed(filters: dict[str, list[str]]) -> list[op.NetworkInfo]:
    return [each for each in container_keeper().ask(op.ListNetworks()) if network_views.matches(each, filters)]


def _row(network: op.NetworkInfo, whole: bool) -> dict[str, Any]:
    return {
        "ID": network.id if whole else network.id[:12],
        "Name": network.name,
        "Driver": network_views.driver(network),
        "Scope": "local",
        "IPv6": "false",
        "Internal": str(network.is_internal).lower(),
        **output.label_fields(network.labels),
        "CreatedAt": output.date(datetime.datetime.fromisoformat(network.created).timestamp()),
    }


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Only their IDs.")
@click.option("--no-trunc", is_flag=True, help="Cut nothing short.")
@output.filter_option
@output.format_option
def ls(quiet: bool, no_trunc: bool, filters: tuple[str, ...], form: str | None) -> None:
    """List this job's networks on this node."""
    rows = [_row(each, no_trunc) for each in _listed(output.parse_filters(filters, network_views.FILTERS))]
    output.print_rows(rows, TITLES, "ID Name Driver Scope", form, quiet)


def describe(name: str) -> dict[str, Any]:
    return network_views.inspection(container_keeper().ask(op.InspectNetwork(name)))


@click.command(cls=Command)
@output.inspect_option
@several
def inspect(networks: tuple[str, ...], form: str | None) -> None:
    """Describe networks."""
    output.inspected(networks, form, describe)


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, help="Pass over those that don't exist.")
@several
def rm(networks: tuple[str, ...], force: bool) -> None:
    """Remove networks on which no container runs."""

    def remove(name: str) -> None:
        try:
            container_keeper().ask(op.RemoveNetwork(name))
        except NotFound:
            if not force:
                raise
        else:
            click.echo(name)

    sys.exit(not output.for_each(networks, remove))


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, expose_value=False, help="It never asks.")
@click.option("--filter", "filters", multiple=True, metavar="KEY=VALUE", help="Only these.")
def prune(filters: tuple[str, ...]) -> None:
    """Remove all the job's networks on which no container runs."""
    unused = [*filter(network_views.is_unused, _listed(output.parse_filters(filters, network_views.PRUNE_FILTERS)))]
    for network in unused:
        container_keeper().ask(op.RemoveNetwork(network.id))
    if unused:
        click.echo("\n".join(["Deleted Networks:", *(each.name for each in unused), ""]))


@click.command(cls=Command)
@click.option("--alias", "aliases", multiple=True, metavar="NAME", help="Another name for it on this network.")
@click.option("--ip", default="", metavar="IP", help="Its address.")
@one
@its_container
def connect(network: str, container: str, aliases: tuple[str, ...], ip: str) -> None:
    """Put a container on a further network."""
    container_keeper().ask(op.ConnectNetwork(container, Endpoint(network, aliases, ip)))


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, expose_value=False, help="It needs no force.")
@one
@its_container
def disconnect(network: str, container: str) -> None:
    """Take a container off a network."""
    container_keeper().ask(op.DisconnectNetwork(container, network))


COMMANDS = [create, ls, inspect, rm, prune, connect, disconnect]
