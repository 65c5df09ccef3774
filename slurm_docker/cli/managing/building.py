"""build: by BuildKit in the job's own Docker."""

import contextlib
import os
import sys
import tempfile
from typing import Any

import click

from ...client import observe
from ...common.errors import SdockerError
from ...plan import references
from .. import values
from .images import platform_option
from .requests import Command, library

MAX_DOCKERFILE = 16 * 1024 * 1024
# These go to BuildKit as they are.
ONLY_BUILDKIT = ("secret", "ssh", "build-context", "add-host", "shm-size", "cache-from", "cache-to")


def _dockerfile(path: str) -> tuple[str, bool]:
    """With whether BuildKit can read it where it is."""
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(MAX_DOCKERFILE + 1)
        if len(data) > MAX_DOCKERFILE:
            raise SdockerError(f"{path} is larger than 16 MiB", "move its scripts into files of the context")
        is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        return str(data.decode("utf-16" if is_wide else "utf-8-sig")), os.path.isfile(path) and not is_wide
    except OSError as error:
        raise SdockerError(f"can't read {path}: {error.strerror}", "name the Dockerfile with -f") from None
    except UnicodeDecodeError:
        raise SdockerError(f"{path} is not UTF-8", "save it as UTF-8") from None


def _buildkits_words(given: dict[str, Any]) -> list[str]:
    words = [f"--{name}={value}" for name in (*ONLY_BUILDKIT, "label") for value in given[name.replace("-", "_")]]
    words += [f"--{name}={given[name]}" for name in ("target", "network", "progress") if given[name]]
    return (
        words + ["--pull"] * given["pull"] + ["--no-cache"] * given["no_cache"] + ["--progress=quiet"] * given["quiet"]
    )


def _build(context: str, given: dict[str, Any]) -> str:
    from ...jobengine import building, images
    from ...jobengine.engine import Engine

    known, host, path = library(given["quiet"]), observe.environment(), given["file"] or f"{context}/Dockerfile"
    text, is_in_place = _dockerfile(path)
    pairs = (values.variable(each, host, "--build-arg") for each in given["build_arg"])
    arguments = {name: value for pair in pairs for name, value in pair.items()}
    engine = Engine()
    with contextlib.ExitStack() as stack:
        if not is_in_place:
            copy = stack.enter_context(tempfile.NamedTemporaryFile("wb", 0, dir=engine.places.data))
            copy.write(text.encode())
            path = copy.name
        words = [f"--file={path}", *_buildkits_words(given)]
        return building.build(images.Exchange(engine.start(), known), context, text, given["tag"], arguments, words)


@click.command(cls=Command)
@click.option("--tag", "-t", multiple=True, metavar="NAME", help="Its name in your store.")
@click.option("--file", "-f", metavar="FILE", help="The Dockerfile; by default the context's.")
@click.option("--build-arg", multiple=True, metavar="NAME[=VALUE]", help="A value for an ARG.")
@click.option("--label", multiple=True, metavar="KEY=VALUE", help="A label for the image.")
@click.option("--target", default="", metavar="STAGE", help="Stop after this stage.")
@click.option("--network", default="", metavar="NAME", help="For RUN.")
@click.option("--pull", is_flag=True, help="Fetch the base images from their registries.")
@click.option("--no-cache", is_flag=True, help="Do every step again.")
@click.option("--secret", multiple=True, metavar="id=ID,src=FILE", help="For RUN --mount=type=secret.")
@click.option("--ssh", multiple=True, metavar="default|ID=PATH", help="For RUN --mount=type=ssh.")
@click.option("--build-context", multiple=True, metavar="NAME=PATH", help="A further context.")
@click.option("--add-host", multiple=True, metavar="NAME:IP", help="A line for /etc/hosts.")
@click.option("--shm-size", multiple=True, metavar="SIZE", help="The size of /dev/shm.")
@click.option("--cache-from", multiple=True, metavar="SOURCE", help="A cache beside the store's.")
@click.option("--cache-to", multiple=True, metavar="TARGET", help="A cache beside the store's.")
@click.option("--iidfile", type=click.File("w"), help="Write the image's ID to this file.")
@click.option("--progress", metavar="TYPE", help="auto, plain or tty.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the image's ID.")
@click.option("--rm", "--force-rm", "--load", is_flag=True, expose_value=False, help="These always hold.")
@platform_option
@click.argument("context", type=click.Path(exists=True, file_okay=False))
def build(context: str, **given: Any) -> None:
    """Build an image into your store."""
    image_id = _build(context, given)
    if given["iidfile"]:
        given["iidfile"].write(image_id)
    tagged = [f"Successfully tagged {references.parse(name).short}" for name in given["tag"]]
    sys.stdout.writelines(f"{line}\n" for line in ([image_id] if given["quiet"] else tagged))
