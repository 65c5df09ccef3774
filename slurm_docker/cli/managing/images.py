"""pull, images, rmi, tag, load, save and build."""

import contextlib
import fnmatch
import os
import sys
from typing import Any

import click

from ...client import files, observe
from ...client.callbacks import User
from ...common.errors import NotFound, SdockerError
from ...plan import references
from ...wire import operations as op
from .. import values
from . import output
from .requests import Command, image_keeper, image_names

several = click.argument("images", nargs=-1, required=True, metavar="IMAGE...", shell_complete=image_names)
platform_option = click.option(
    "--platform",
    default="",
    expose_value=False,
    callback=lambda _, __, text: values.check_platform(text),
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
MAX_DOCKERFILE = 64 * 1024


@click.command(cls=Command)
@click.option("--quiet", "-q", is_flag=True, help="Print only its name.")
@platform_option
@click.argument("image", shell_complete=image_names)
def pull(image: str, quiet: bool) -> None:
    """Fetch an image onto this node."""
    node, name = image_keeper(User(quiet=quiet)), references.parse(image)
    if not (quiet or name.tag or name.digest):
        click.echo("Using default tag: latest")
    answer = node.ask(op.PullImage(image))
    if not quiet:
        click.echo(f"Digest: {answer.digest}\n" * bool(answer.digest), nl=False)
        click.echo(f"Status: {'Downloaded newer image' if answer.is_new else 'Image is up to date'} for {name.short}")
    click.echo(name)


def _row(entry: op.ImageInfo, whole: bool) -> dict[str, str]:
    return {
        "Repository": entry.repository,
        "Tag": entry.tag or "<none>",
        "Digest": entry.digest or "<none>",
        "ID": entry.id if whole else entry.id[-64:][:12],
        "CreatedSince": f"{output.since(entry.created)} ago" if entry.created > 0 else "N/A",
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
    """List the images that you can run on this node."""
    node, wanted = image_keeper(), output.parse_filters(filters, ("reference", "dangling"))
    patterns = [
        text.removeprefix("docker.io/").removeprefix("library/")
        for text in [pattern or "", *wanted.get("reference", ())]
        if text
    ]

    def is_wanted(entry: op.ImageInfo) -> bool:
        names = (
            entry.repository,
            f"{entry.repository}:{entry.tag}",
            f"{entry.repository}@{entry.digest}",
        )
        named = not patterns or any(fnmatch.fnmatchcase(name, each) for name in names for each in patterns)
        return named and not {"true", "1"} & {*wanted.get("dangling", ())}

    rows = [_row(entry, no_trunc) for entry in node.ask(op.ListImages()) if is_wanted(entry)]
    usual = "table {{.Repository}}\t{{.Tag}}\t" + "{{.Digest}}\t" * digests + "{{.ID}}\t{{.CreatedSince}}\t{{.Size}}"
    click.echo(output.table(rows, output.chosen_form(form, usual, quiet), TITLES), nl=False)


def describe(name: str) -> object:
    image = files.resolve(name)
    return image_keeper(User(image.upload, quiet=True)).ask(op.InspectImage(image.name))


@click.command("inspect", cls=Command)
@click.option("--format", "-f", "form", metavar="TEMPLATE", help="A Go template, or `json`.")
@several
def inspect(images: tuple[str, ...], form: str | None) -> None:
    """Describe images."""
    output.inspected(images, form, describe)


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, help="Also if a container uses it, or if it doesn't exist.")
@several
def rmi(images: tuple[str, ...], force: bool) -> None:
    """Remove your own names for images."""
    node = image_keeper()

    def remove(name: str) -> None:
        with contextlib.suppress(*[NotFound] * force):
            click.echo(
                "".join(f"{line}\n" for line in node.ask(op.RemoveImage(files.resolve(name).name, force=force))),
                nl=False,
            )

    sys.exit(not output.for_each(images, remove))


@click.command(cls=Command)
@click.argument("source", shell_complete=image_names)
@click.argument("target")
def tag(source: str, target: str) -> None:
    """Give an image a name that only you see."""
    image = files.resolve(source)
    image_keeper(User(image.upload)).ask(op.TagImage(image.name, target))


@click.command(cls=Command)
@click.option("--input", "-i", "path", default="", metavar="FILE", help="The archive; by default stdin.")
@click.option("--quiet", "-q", is_flag=True, expose_value=False, help="It shows no progress anyway.")
def load(path: str) -> None:
    """Load a `docker save` or OCI archive, or a .sqsh."""
    import hashlib

    image_keeper()
    if not path and sys.stdin.isatty():
        raise SdockerError("no archive was given", "name one with -i FILE, or pipe it in")
    with files.opened(path) as found:
        for image in found:
            request = op.LoadImage(tuple(image.names), f"unnamed:{hashlib.sha256(image.config).hexdigest()[:12]}")
            image_id = image_keeper(User(image.upload)).ask(request)
            lines = [f"Loaded image: {references.parse(name).short}" for name in image.names]
            click.echo("\n".join(lines or [f"Loaded image ID: {image_id}"]))


@click.command(cls=Command)
@click.option("--output", "-o", "path", metavar="FILE", help="The archive; by default stdout.")
@several
def save(images: tuple[str, ...], path: str | None) -> None:
    """Write images to an archive."""
    from ...client.files import archives

    node = image_keeper()
    if not path and sys.stdout.isatty():
        raise SdockerError("an archive can't go to a terminal", "name a file with -o FILE, or pipe it")
    archive = archives.with_users_names(node.download(op.SaveImages(images)))
    if not path or (os.path.exists(path) and not os.path.isfile(path)):
        with click.open_file(path or "-", "wb") as file:
            file.writelines(archive)
        return
    partial = os.path.join(os.path.dirname(path), f".{os.path.basename(path)[:200]}.{os.getpid()}")
    try:
        with open(partial, "wb") as file:
            file.writelines(archive)
        os.rename(partial, path)
    except OSError as error:
        raise SdockerError(f"can't write {path}: {error.strerror}", "nothing was saved; choose another place") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


@click.command(cls=Command)
@click.option("--force", "-f", is_flag=True, expose_value=False, help="It never asks.")
def prune() -> None:
    """Remove your images that have no name."""
    unnamed = [f"unnamed:{row.tag}" for row in image_keeper().ask(op.ListImages()) if row.repository == "unnamed"]
    click.get_current_context().invoke(rmi, images=tuple(unnamed), force=False)


def _dockerfile(path: str) -> str:
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(MAX_DOCKERFILE + 1)
        if len(data) > MAX_DOCKERFILE:
            raise SdockerError(f"{path} is larger than 64 KiB", "move its scripts into files of the context")
        return str(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise SdockerError(f"can't read {path}: {error.strerror}", "name the Dockerfile with -f") from None
    except UnicodeDecodeError:
        raise SdockerError(f"{path} is not UTF-8", "save it as UTF-8") from None


@click.command(cls=Command)
@click.option("--tag", "-t", "names", multiple=True, metavar="NAME", help="Its name, which only you see.")
@click.option("--file", "-f", "path", metavar="FILE", help="The Dockerfile; by default the context's.")
@click.option("--build-arg", "arguments", multiple=True, metavar="NAME[=VALUE]", help="A value for an ARG.")
@click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="A label for the image.")
@click.option("--target", default="", metavar="STAGE", help="Stop after this stage.")
@click.option("--network", default="host", metavar="NAME", help="For RUN; host by default.")
@click.option("--pull", "fresh", is_flag=True, help="Fetch the base images again.")
@click.option("--iidfile", type=click.File("w"), help="Write the image's ID to this file.")
@click.option("--progress", metavar="TYPE", expose_value=False, help="It is always plain.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the image's ID.")
@click.option("--no-cache", "--rm", "--force-rm", is_flag=True, expose_value=False, help="These always hold.")
@platform_option
@click.argument("context", type=click.Path(exists=True, file_okay=False))
def build(context: str, names: tuple[str, ...], path: str | None, quiet: bool, fresh: bool, **more: Any) -> None:
    """Build an image for yourself, where the site allows it."""
    from ...client.files.context import archive

    node, host = image_keeper(User(lambda: archive(context), quiet)), observe.environment()
    wanted = op.BuildImage(
        _dockerfile(path or os.path.join(context, "Dockerfile")),
        names,
        {
            name: value
            for text in more["arguments"]
            for name, value in values.variable(text, host, "--build-arg").items()
        },
        {text.partition("=")[0]: text.partition("=")[2] for text in more["labels"]},
        more["target"],
        more["network"].replace("default", "bridge"),
        fresh,
    )
    image_id = node.ask(wanted, lambda *_: None) if quiet else node.ask(wanted)
    if more["iidfile"]:
        more["iidfile"].write(image_id)
    for line in [image_id] if quiet else [f"Successfully tagged {references.parse(name).short}" for name in names]:
        click.echo(line)
