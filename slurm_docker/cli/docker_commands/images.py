"""pull, push, images, inspect, history, rmi, tag, prune and `system df`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from ...common.errors import NotFound
from ...common.filters import is_true, passes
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
    known = library(quiet)
    name = references.parse(image)
    if not (quiet or name.tag or name.digest):
        click.echo("Using default tag: latest")
    answer = known.pull(image)
    if not quiet:
        click.echo(f"Digest: {answer.digest}")
        click.echo(f"Status: {'Downloaded newer image' if answer.is_new else 'Image is up to date'} for {name.short}")
    click.echo(name)


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Print only its name.")
@click.option("--all-tags", "-a", is_flag=True, help="Every tag of the repository that you have.")
@platform_option
@click.argument("image", shell_complete=image_names)
def push(image: str, quiet: bool, all_tags: bool) -> None:
    """Send an image to its registry, with your login."""
    from ...images import transfers

    known = library(quiet)
    for each in transfers.to_push(known, image, all_tags):
        digest = transfers.push(known, each)
        click.echo(each if quiet else f"{each.tag}: digest: {digest}")


def _age_fields(created: float) -> dict[str, str]:
    age = f"{since(created)} ago" if created > 0 else "N/A"
    return {"CreatedSince": age, "CreatedAt": output.date(max(created, 0))}


def _row(entry: "ImageInfo", whole: bool) -> dict[str, str]:
    return {
        "Repository": entry.repository,
        "Tag": entry.tag or "<none>",
        "Digest": entry.digest or "<none>",
        "ID": entry.id if whole else entry.id[-64:][:12],
        **_age_fields(entry.created),
        "Size": output.size(entry.size),
    }


@click.command("images", cls=Command)
@click.option("--all", "-a", is_flag=True, expose_value=False, help="None is hidden anyway.")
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
    from ...images.library import UNNAMED

    listed = library().listing()
    wanted = output.parse_filters(filters, ("reference", "dangling"))
    if pattern:
        wanted.setdefault("reference", []).append(pattern)
    named = {entry.id for entry in listed if entry.repository != UNNAMED}

    def is_wanted(entry: "ImageInfo") -> bool:
        tests = {"reference": entry.matches, "dangling": lambda text: is_true("dangling", text) != (entry.id in named)}
        return passes(wanted, {}, tests)

    rows = [_row(entry, no_trunc) for entry in listed if is_wanted(entry)]
    usual = "Repository Tag Digest ID CreatedSince Size" if digests else "Repository Tag ID CreatedSince Size"
    output.print_rows(rows, TITLES, usual, form, quiet)


@click.command("inspect", cls=Command)
@output.inspect_option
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


def _step_row(step: dict[str, Any], whole: bool) -> dict[str, str]:
    from ...images.configs import created

    command = " ".join(str(step.get("created_by", "")).split())
    size = step.get("size", 0 if step.get("empty_layer") else None)
    return {
        "ID": "<missing>",
        **_age_fields(created(step)),
        "CreatedBy": command if whole or len(command) <= 45 else f"{command[:44]}…",
        "Size": output.size(size) if isinstance(size, int) else "N/A",
        "Comment": step.get("comment", ""),
    }


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Only the IDs.")
@click.option("--no-trunc", is_flag=True, help="Cut nothing short.")
@output.format_option
@click.argument("image", shell_complete=image_names)
def history(image: str, quiet: bool, no_trunc: bool, form: str | None) -> None:
    """Show the steps by which an image was made."""
    known = library()
    image_id = str(known.inspect(image)["Id"])
    rows = [_step_row(step, no_trunc) for step in reversed(known.history(image))]
    if rows:
        rows[0]["ID"] = image_id if no_trunc else image_id[-64:][:12]
    titles = TITLES | {"ID": "IMAGE", "CreatedBy": "CREATED BY", "Comment": "COMMENT"}
    output.print_rows(rows, titles, "ID CreatedSince CreatedBy Size Comment", form, quiet)


@click.command(cls=Command)
@click.option("--all", "-a", "cached_too", is_flag=True, help="Also your build cache, and any old cache on this node.")
@click.option("--force", "-f", is_flag=True, expose_value=False, help="It never asks.")
def prune(cached_too: bool) -> None:
    """Remove your images that have no name, and free what no image needs."""
    lines, freed = library().prune(cached_too)
    click.echo("\n".join([*lines, f"Total reclaimed space: {output.size(freed)}"]))


@click.command(cls=Command)
@output.format_option
def df(form: str | None) -> None:
    """Show the space that your images take."""
    from ...images import build_cache, cleanup

    stores = library().stores
    rows = []
    for store, kind in zip(stores.writable, ("Images", "Node cache"), strict=False):
        used = cleanup.usage(store)
        sizes = {"Size": output.size(used.size), "Reclaimable": output.size(used.reclaimable)}
        rows.append(
            {"Type": kind, "TotalCount": str(used.images), "Active": str(used.in_use), **sizes, "Path": store.path}
        )
    built = output.size(build_cache.size(stores.own))
    rows.append(rows[0] | {"Type": "Build Cache", "TotalCount": "", "Active": "", "Size": built, "Reclaimable": built})
    titles = {key: key.removesuffix("Count").upper() for key in rows[0]}
    output.print_rows(rows, titles, " ".join(titles), form)
