"""The command `push`."""

import tempfile
from typing import TYPE_CHECKING

import click

from ...common.errors import SdockerError
from ...common.frozen import replace
from ...plan import references
from ...plan.references import Reference
from .images import platform_option
from .requests import Command, image_names, library

if TYPE_CHECKING:
    from ...images.index import Stored
    from ...images.library import Library


def _record_digest(known: "Library", image: "Stored", name: Reference, digest: str) -> None:
    """Makes the digest a name of the image, in the store that has it."""
    from ...images import writing

    if image.store not in known.stores.writable:
        return
    with writing.opened(image.store, known.places) as writer:
        # The tag may be one of the node's Docker, or may have been moved during the push.
        tagged = image.store.find(str(name))
        if tagged and tagged.entry.id == image.entry.id:
            writer.name(tagged, str(name), digest)
        elif image.store.entry(image.entry.id):
            writer.name(image, str(replace(name, digest=digest)), digest)


def push_image(known: "Library", name: Reference) -> str:
    """Sends the image of this name to its registry, and returns its digest there."""
    from ...images import skopeo, uploads

    image = known.readable(str(name))
    session = skopeo.Session(name.registry, known.places, known.user.login(name.registry), known.user.progress)
    try:
        with tempfile.TemporaryDirectory(prefix="sdocker-push-") as scratch:
            digest = uploads.Upload(image, scratch).send(name, session)
    except OSError as error:
        hint = f"the new layers need room in {tempfile.gettempdir()}; name another directory with TMPDIR"
        raise SdockerError(f"can't push {name.short}: {error}", hint) from None
    try:
        _record_digest(known, image, name, digest)
    except SdockerError as error:
        known.user.warn(f"{name.short} was pushed, but its digest is not noted: {error.message}")
    return digest


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Print only its name.")
@click.option("--all-tags", "-a", is_flag=True, help="Every tag of the repository that you have.")
@platform_option
@click.argument("image", shell_complete=image_names)
def push(image: str, quiet: bool, all_tags: bool) -> None:
    """Send an image to its registry, with your login."""
    known = library(quiet)
    name = references.parse(known.new_name(image))
    tags = (
        [row.tag for row in known.listing() if row.repository == name.short_repository and row.tag] if all_tags else []
    )
    for each in [references.parse(f"{name.repository}:{tag}") for tag in tags or [name.tag]]:
        digest = push_image(known, each)
        click.echo(each if quiet else f"{each.tag}: digest: {digest}")
