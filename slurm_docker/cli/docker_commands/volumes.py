"""volume create, ls, inspect, rm and prune."""

import sys

import click

from ...common.errors import NotFound, SdockerError
from ...images import volumes
from ...images.index import Store
from . import output
from .backends import Command, completing, leave_to_docker_in_direct_mode

TITLES = {"Driver": "DRIVER", "Name": "VOLUME NAME", "Scope": "SCOPE", "Mountpoint": "MOUNTPOINT", "Labels": "LABELS"}
known_names = completing(lambda: [each["Name"] for each in volumes.listing(volumes.own_store(), {})])
several = click.argument("names", nargs=-1, required=True, metavar="VOLUME...", shell_complete=known_names)


def _store() -> Store:
    leave_to_docker_in_direct_mode()
    return volumes.own_store()


@click.command(cls=Command)
@click.option("--label", "labels", multiple=True, metavar="KEY[=VALUE]", help="Set a label.")
@click.option("--driver", "-d", type=click.Choice(["local"]), expose_value=False, help="There is only this one.")
@click.option("--name", "flag", hidden=True, default="")
@click.argument("name", default="")
def create(name: str, flag: str, labels: tuple[str, ...]) -> None:
    """Make a volume, unless it exists."""
    if name and flag:
        raise SdockerError(f"the volume has two names, {flag} and {name}", "leave --name out")
    click.echo(volumes.create(_store(), name or flag, dict(text.partition("=")[::2] for text in labels))["Name"])


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Only their names.")
@output.filter_option
@output.format_option
def ls(quiet: bool, filters: tuple[str, ...], form: str | None) -> None:
    """List your volumes."""
    found = volumes.listing(_store(), output.parse_filters(filters, volumes.FILTERS))
    rows = [{key: volume[key] for key in TITLES} | output.label_fields(volume["Labels"] or {}) for volume in found]
    if quiet and form in (None, "", "table"):
        form = "{{.Name}}"
    output.print_rows(rows, TITLES, "Driver Name", form)


@click.command(cls=Command)
@output.inspect_option
@several
def inspect(names: tuple[str, ...], form: str | None) -> None:
    """Describe volumes."""
    store = _store()
    output.inspected(names, form, lambda name: volumes.inspect(store, name))


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, help="Pass over those that don't exist.")
@several
def rm(names: tuple[str, ...], force: bool) -> None:
    """Remove volumes that no container has."""
    store = _store()

    def remove(name: str) -> None:
        try:
            volumes.remove(store, name)
        except NotFound:
            if not force:
                raise
        click.echo(name)

    sys.exit(not output.for_each(names, remove))


@click.command(cls=Command)
@click.option("--all", "-a", "everything", is_flag=True, help="Those with a name too.")
@click.option("--force", "-f", is_flag=True, help="Don't ask.")
@click.option("--filter", "filters", multiple=True, metavar="KEY=VALUE", help="Only these.")
def prune(everything: bool, force: bool, filters: tuple[str, ...]) -> None:
    """Remove the unused volumes that were given no name."""
    store = _store()
    wanted = output.parse_filters(filters, volumes.PRUNE_FILTERS)
    if everything:
        wanted["all"] = ["true"]
    if "all" in wanted and not force:
        click.confirm("This removes every volume that no container has, with its files. Go on?", abort=True)
    removed, freed = volumes.prune(store, wanted)
    if removed:
        click.echo("\n".join(["Deleted Volumes:", *removed, ""]))
    click.echo(f"Total reclaimed space: {output.size(freed, digits=4)}")


COMMANDS = [create, ls, inspect, rm, prune]
