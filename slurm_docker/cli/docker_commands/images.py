"""pull, images, inspect, history, rmi, tag, prune and `system df`."""

import sys
from typing import TYPE_CHECKING

import click

from ...common.errors import NotFound
from ...common.units import check_platform, since
from ...plan import references
from . import output
from .backends import Command, image_names, library

if TYPE_CHECKING:
    from ...images.library import ImageInfo

several = click.argument("images", nargs=-1, required=True, metavar="IMAGE...", shell_complete=image_names)
platform_option = click.option(
    "--platform",
    default="",
    expose_value=False,
    callback=lambda _, __, text: check_platform(text),
    help="The node's own.",
)
TITLES = {
    "Repository": "REPOSITORY",
    "Tag": "TAG",
    "Digest": "DIGEST",
    "ID": "IMAGE ID",
    "CreatedSince": "CREATED",
    "CreatedAt": "CREATED AT",
    "Size": "SIZE",
}


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Print only its name.")
@platform_option
@click.argument("image", shell_complete=image_names)
def pull(image: str, quiet: bool) -> None:
    """Fetch an image."""
    known, name = library(quiet), references.parse(image)
    if not (quiet or name.tag or name.digest):
        click.echo("Using default tag: latest")
    answer = known.pull(image)
    if not quiet:
        click.echo(f"Digest: {answer.digest}")
        click.echo(f"Status: {'Downloaded newer image' if answer.is_new else 'Image is up to date'} for {name.short}")
    click.echo(name)


def _row(entry: "ImageInfo", whole: bool) -> dict[str, str]:
    return {
        "Repository": entry.repository,
        "Tag": entry.tag or "<none>",
        "Digest": entry.digest or "<none>",
        "ID": entry.id if whole else entry.id[-64:][:12],
        "CreatedSince": f"{since(entry.created)} ago" if entry.created > 0 else "N/A",
        "CreatedAt": output.date(max(entry.created, 0)),
        "Size": output.size(entry.size),
    }


@click.command("images", cls=Command)
@click.option("--all", "-a", is_flag=True, expose_value=False, help="All of them have names.")
@click.option("--quiet", "-q", is_flag=True, help="Only their IDs.")
@click.option("--digests", is_flag=True, help="With their digests.")
@click.option("--no-trunc", is_flag=True, help="Cut nothing short.")
@output.filter_option
@output.format_option
@click.argument("pattern", required=False, metavar="[REPOSITORY[:TAG]]", shell_complete=image_names)
def ls(
    pattern: str | None, quiet: bool, digests: bool, no_trunc: bool, filters: tuple[str, ...], form: str | None
) -> None:
    """List the images that you can run here."""
    known, wanted = library(), output.parse_filters(filters, ("reference", "dangling"))
    patterns = [*filter(None, [pattern]), *wanted.get("reference", ())]
    listed = [] if {"true", "1"} & {*wanted.get("dangling", ())} else known.listing()
    rows = [_row(entry, no_trunc) for entry in listed if not patterns or any(map(entry.matches, patterns))]
    digest = "{{.Digest}}\t" if digests else ""
    usual = "table {{.Repository}}\t{{.Tag}}\t" + digest + "{{.ID}}\t{{.CreatedSince}}\t{{.Size}}"
    click.echo(output.table(rows, output.chosen_form(form, usual, quiet), TITLES), nl=False)


@click.command("inspect", cls=Command)
@click.option("--format", "-f", "form", metavar="TEMPLATE", help="A Go template, or `json`.")
@several
def inspect(images: tuple[str, ...], form: str | None) -> None:
    """Describe images."""
    output.inspected(images, form, library().inspect)


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, help="Also if it is in use, has several names, or doesn't exist.")
@several
def rmi(images: tuple[str, ...], force: bool) -> None:
    """Remove your own names for images."""
    from ...images import build_cache

    known = library()

    def remove(name: str) -> None:
        try:
            for line in known.remove(name, force):
                click.echo(line)
        except NotFound:
            if not force:
                raise

    succeeded = output.for_each(images, remove)
    build_cache.prune(known.stores.own, everything=False)
    sys.exit(not succeeded)


@click.command(cls=Command)
@click.argument("source", shell_complete=image_names)
@click.argument("target")
def tag(source: str, target: str) -> None:
    """Give an image a name in your store."""
    library().tag(source, target)


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Only the IDs.")
@click.option("--no-trunc", is_flag=True, help="Cut nothing short.")
@output.format_option
@click.argument("image", shell_complete=image_names)
def history(image: str, quiet: bool, no_trunc: bool, form: str | None) -> None:
    """Show the steps by which an image was made."""
    from ...images.configs import created

    known = library()
    rows: list[dict[str, object]] = []
    image_id = str(known.inspect(image)["Id"])
    for step in reversed(known.history(image)):
        command, size = " ".join(str(step.get("created_by", "")).split()), step.get("size")
        rows.append(
            {
                "ID": "<missing>" if rows else image_id if no_trunc else image_id[-64:][:12],
                "CreatedSince": f"{since(created(step))} ago" if created(step) > 0 else "N/A",
                "CreatedAt": output.date(max(created(step), 0)),
                "CreatedBy": command if no_trunc or len(command) <= 45 else f"{command[:44]}…",
                "Size": output.size(size) if isinstance(size, int) else "0B" if step.get("empty_layer") else "N/A",
                "Comment": step.get("comment", ""),
            }
        )
    usual = "table {{.ID}}\t{{.CreatedSince}}\t{{.CreatedBy}}\t{{.Size}}\t{{.Comment}}"
    titles = TITLES | {"ID": "IMAGE", "CreatedBy": "CREATED BY", "Comment": "COMMENT"}
    click.echo(output.table(rows, output.chosen_form(form, usual, quiet), titles), nl=False)


@click.command(cls=Command)
@click.option(
    "--all", "-a", "cached_too", is_flag=True, help="Also your build cache, and what release 0.2 cached here."
)
@click.option("--force", "-f", is_flag=True, expose_value=False, help="It never asks.")
def prune(cached_too: bool) -> None:
    """Remove your images that have no name, and free what no image needs."""
    lines, freed = library().prune(cached_too)
    click.echo("\n".join([*lines, f"Total reclaimed space: {output.size(freed)}"]))


@click.command(cls=Command)
@output.format_option
def df(form: str | None) -> None:
    """Show the space that your images take."""
    from ...images import build_cache, cleaning

    stores, rows = library().stores, []
    for store, kind in zip(stores.writable, ("Images", "Node cache"), strict=False):
        used = cleaning.usage(store)
        sizes = {"Size": output.size(used.size), "Reclaimable": output.size(used.reclaimable)}
        rows.append(
            {"Type": kind, "TotalCount": str(used.images), "Active": str(used.in_use), **sizes, "Path": store.path}
        )
    built = output.size(build_cache.size(stores.own))
    rows.append(rows[0] | {"Type": "Build Cache", "TotalCount": "", "Active": "", "Size": built, "Reclaimable": built})
    titles = {key: key.removesuffix("Count").upper() for key in rows[0]}
    usual = "table " + "\t".join(f"{{{{.{key}}}}}" for key in titles)
    click.echo(output.table(rows, output.chosen_form(form, usual), titles), nl=False)
