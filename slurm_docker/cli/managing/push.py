"""The command `push`."""

import tempfile

import click

from ...plan import references
from .destination import write_archive
from .images import platform_option
from .requests import Command, image_names, library


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Print only its name.")
@click.option("--all-tags", "-a", is_flag=True, help="Every tag of the repository that you have.")
@platform_option
@click.argument("image", shell_complete=image_names)
def push(image: str, quiet: bool, all_tags: bool) -> None:
    """Send an image to its registry, with your login."""
    from ...store import exporting, registry

    known = library(quiet)
    name = references.parse(known.new_name(image))
    tags = (
        [row.tag for row in known.listing() if row.repository == name.short_repository and row.tag] if all_tags else []
    )
    for each in [references.parse(f"{name.repository}:{tag}") for tag in tags or [name.tag]]:
        archive = exporting.docker_archive([(known.readable(str(each)), "")])
        with tempfile.TemporaryDirectory(prefix="sdocker-push-") as scratch:
            write_archive(f"{scratch}/image.tar", archive)
            digest = registry.push(f"{scratch}/image.tar", each, known.places, known.user.login(each.registry))
        click.echo(each if quiet else f"{each.tag}: digest: {digest}")
