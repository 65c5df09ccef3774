"""The commands that bring images in and out: load, save, import, export, commit and cp."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

from ...api import views
from ...common.errors import SdockerError
from .. import is_docker
from . import containers, kept
from .backends import Command, container_names, library
from .images import platform_option, several

FORMATS = {".sqsh": "sqsh", ".squashfs": "sqsh", ".sqfs": "sqsh", ".sif": "sif", ".simg": "sif"}

output_option = click.option("--output", "-o", "path", metavar="FILE", help="The archive; by default stdout.")


def _note_options(command: Callable[..., Any]) -> Callable[..., Any]:
    message = click.option("--message", "-m", default="", help="A comment for the image.")
    change = click.option("--change", "-c", "changes", multiple=True, help="A Dockerfile's instruction to apply.")
    return change(message(command))


def _write_archive(path: str | None, archive: Iterable[bytes]) -> None:
    """Writes to stdout, a pipe or a device as it comes. A file appears whole or not at all."""
    from ...images import replacement

    if not path and sys.stdout.isatty():
        raise SdockerError("an archive can't go to a terminal", "name a file with -o FILE, or pipe it")
    if path and os.path.isdir(path):
        raise SdockerError(f"can't write {path}: it is a directory", "name a file")
    if not path or (os.path.exists(path) and not os.path.isfile(path)):
        with click.open_file(path or "-", "wb") as file:
            file.writelines(archive)
    else:
        with replacement.file(path) as partial, open(partial, "wb") as file:
            file.writelines(archive)


@click.command(cls=Command)
@click.option("--input", "-i", "path", default="", metavar="FILE", help="The archive; by default stdin.")
@click.option("--quiet", "-q", is_flag=True, expose_value=False, help="It shows no progress anyway.")
def load(path: str) -> None:
    """Load an archive, a .sqsh, a SIF file or a directory."""
    from ...images import transfers

    known = library()
    if not path and sys.stdin.isatty():
        raise SdockerError("no archive was given", "name one with -i FILE, or pipe it in")
    for line in transfers.load(known, path):
        click.echo(line)


@click.command(cls=Command)
@output_option
@click.option(
    "--format", "form", type=click.Choice(["docker", "sqsh", "sif"]), help="By default, as the file's name ends."
)
@several
def save(images: tuple[str, ...], path: str | None, form: str | None) -> None:
    """Write images to an archive, or one to a .sqsh or a .sif."""
    from ...images import apptainer_files, exports, replacement, transfers

    known = library()
    form = form or FORMATS.get(os.path.splitext(path or "")[1], "docker")
    if form == "docker":
        _write_archive(path, transfers.save(known, images))
    elif not path or len(images) > 1:
        raise SdockerError(f"a .{form} is a file with one image", f"write: sdocker save -o FILE.{form} IMAGE")
    elif form == "sif":
        apptainer_files.write_sif(known.readable(images[0]), path)
    else:
        stored = known.readable(images[0])
        with replacement.file(path) as partial:
            exports.write_squashfs(stored, partial)


@click.command("import", cls=Command)
@_note_options
@platform_option
@click.argument("source", metavar="FILE|-")
@click.argument("name", required=False)
def import_files(source: str, name: str | None, changes: tuple[str, ...], message: str) -> None:
    """Make an image of a tar archive of files."""
    from ...files import commit as committing

    note = committing.Note(changes, message or f"Imported from {source}")
    click.echo(committing.import_files(library(), "" if source == "-" else source, name or "", note))


@click.command(cls=Command)
@output_option
@containers.one
def export(container: str, path: str | None) -> None:
    """Write a container's own files to a tar archive."""
    from ...files.container import ContainerFiles

    _write_archive(path, ContainerFiles(containers.find(container).id, "read", pauses=True).exported())


class Commit(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As in Docker, --pause has a value only after `=`, so the next word is the container."""
        spelled = {"-p": "--pause=1", "--pause": "--pause=1", "-p=true": "--pause=1", "-p=false": "--pause=0"}
        return super().parse_args(ctx, [spelled.get(word, word) for word in args])


@click.command(cls=Commit)
@_note_options
@click.option("--author", "-a", default="", help="The image's author.")
@click.option("--pause", "-p", type=bool, default=True, help="Pause it while its files are read, as by default.")
@containers.one
@click.argument("name", required=False)
def commit(container: str, name: str | None, changes: tuple[str, ...], message: str, author: str, pause: bool) -> None:
    """Make an image in your store of a container's changes."""
    from ...files import commit as committing

    known = library()
    saved = kept.stopped(container)
    found = saved or containers.find(container)
    note = committing.Note(changes, message, author, views.image_settings(found) if is_docker() else {})
    if saved:
        click.echo(committing.commit_saved(known, saved, name or "", note))
    else:
        click.echo(committing.commit(known, found, name or "", note, pause))


def _container_path(text: str) -> tuple[str, str]:
    """Splits CONTAINER:PATH as Docker does. The container is empty for a path of the node's."""
    container, colon, path = text.partition(":")
    return (container, path) if colon and not text.startswith((".", "/")) else ("", text)


@click.command("cp", cls=Command)
@click.option(
    "--archive", "-a", "keeps_owners", is_flag=True, help="Keep the files' owners, if you have a range of ids."
)
@click.option("--follow-link", "-L", "follows", is_flag=True, help="Follow a link that SOURCE names.")
@click.option("--quiet", "-q", is_flag=True, expose_value=False, help="It shows no progress anyway.")
@click.argument("source", shell_complete=container_names)
@click.argument("target")
def copy(source: str, target: str, keeps_owners: bool, follows: bool) -> None:
    """Copy files between CONTAINER:PATH and the node.

    In place of the node's path, - is a tar archive on stdin or stdout.
    """
    from ...files import cp

    reading, source = _container_path(source)
    writing, target = _container_path(target)
    if bool(reading) == bool(writing):
        raise SdockerError("cp copies between a container and the node", "write one of the two as CONTAINER:PATH")
    containers.find(reading or writing)
    if reading:
        cp.out_of(reading, source, target, keeps_owners, follows)
    else:
        cp.into(writing, source, target, keeps_owners, follows)
