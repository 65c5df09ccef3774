"""The command `push`."""

import click

from .backends import Command, image_names, library
from .images import platform_option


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
