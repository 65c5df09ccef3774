"""build."""

import os
from typing import Any

import click

from ...client import observe
from ...client.callbacks import User
from ...common.errors import SdockerError
from ...plan import references
from ...wire import operations as op
from .. import values
from .images import platform_option
from .requests import Command, image_keeper, library

MAX_DOCKERFILE = 64 * 1024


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
    known = library(quiet=True)
    # The builder has named it in the node's Docker, where an older image of the store's would hide it.
    with known.writing() as writer:
        for name in names or [f"unnamed:{image_id[-64:][:12]}"]:
            known.from_node(writer, name)
    if more["iidfile"]:
        more["iidfile"].write(image_id)
    for line in [image_id] if quiet else [f"Successfully tagged {references.parse(name).short}" for name in names]:
        click.echo(line)
