"""build: by BuildKit in the job's own Docker."""

import contextlib
import os
import shutil
import sys
import tempfile
from typing import IO, TYPE_CHECKING, Any

import click

from ...common.errors import SdockerError
from ...common.units import clean_path
from ...devices import observe
from ...plan import references
from .. import values
from .backends import Command, library
from .images import platform_option, push

if TYPE_CHECKING:
    from ...engine.buildkit import Input

MAX_DOCKERFILE = 16 * 1024 * 1024
# These go to BuildKit as they are.
ONLY_BUILDKIT = ("secret", "ssh", "build-context", "add-host", "shm-size", "cache-from", "cache-to")


def _text(file: IO[bytes], name: str) -> tuple[str, bool]:
    """Returns a Dockerfile's text, and whether BuildKit can read its encoding."""
    data = file.read(MAX_DOCKERFILE + 1)
    if len(data) > MAX_DOCKERFILE:
        raise SdockerError(f"{name} is larger than 16 MiB", "move its scripts into files of the context")
    is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig"), not is_wide
    except UnicodeDecodeError:
        raise SdockerError(f"{name} is not UTF-8", "save it as UTF-8") from None


def _dockerfile(path: str) -> tuple[str, bool]:
    """Returns its text, and whether BuildKit can read it where it is."""
    try:
        with click.open_file(path, "rb") as file:
            text, is_readable = _text(file, path)
    except OSError as error:
        raise SdockerError(f"can't read {path}: {error.strerror}", "name the Dockerfile with -f") from None
    return text, is_readable and os.path.isfile(path)


def _in_directory(context: str, path: str, text: str, is_in_place: bool, scratch: str) -> "Input":
    from ...engine.buildkit import Input

    if not is_in_place:
        path = f"{scratch}/Dockerfile"
        with open(path, "wb") as file:
            file.write(text.encode())
    return Input(context, path, text, os.path.realpath(context))


def _archived_dockerfile(file: IO[bytes], path: str | None) -> tuple[str, str]:
    """Returns the path and the text of the Dockerfile in a context that came as an archive."""
    import tarfile

    from ...images.archives import DAMAGE

    try:
        with tarfile.open(fileobj=file) as archive:
            members = {clean_path(info.name): info for info in archive}
            for name in [path] if path else ["Dockerfile", "dockerfile"]:
                info = members.get(clean_path(name))
                if info and (content := archive.extractfile(info)):
                    return name, _text(content, name)[0]
    except DAMAGE as error:
        raise SdockerError(f"the archive on stdin is damaged: {error}", "make it again with tar") from None
    raise SdockerError(f"the archive on stdin has no {path or 'Dockerfile'}", "name the Dockerfile in it with -f")


def _on_stdin(path: str | None, copy: IO[bytes], scratch: str) -> "Input":
    """Reads a context's archive from stdin, or else a Dockerfile, which gets an empty context."""
    from ...engine.buildkit import Input
    from ...images.archives import UNPACKERS

    if path == "-":
        raise SdockerError("stdin can't hold both the context and the Dockerfile", "leave out `-f -`")
    shutil.copyfileobj(sys.stdin.buffer, copy)
    copy.seek(0)
    start = copy.read(262)
    copy.seek(0)
    if not start:
        raise SdockerError("stdin is empty", "pipe a Dockerfile or a tar archive of the context into `build -`")
    if start.startswith(tuple(UNPACKERS)) or start[257:] == b"ustar":
        path, text = _archived_dockerfile(copy, path)
        copy.seek(0)
        return Input("-", path, text, os.getcwd(), copy)
    if path:
        raise SdockerError(f"there are two Dockerfiles: {path} and the one on stdin", "leave out -f")
    text, _ = _text(copy, "the Dockerfile on stdin")
    os.mkdir(f"{scratch}/empty")
    return _in_directory(f"{scratch}/empty", "", text, False, scratch)._replace(directory=os.getcwd())


def _buildkits_words(given: dict[str, Any]) -> list[str]:
    words = [f"--{name}={value}" for name in (*ONLY_BUILDKIT, "label") for value in given[name.replace("-", "_")]]
    words += [f"--{name}={given[name]}" for name in ("target", "network", "progress") if given[name]]
    switches = {"pull": "--pull", "no_cache": "--no-cache", "quiet": "--progress=quiet"}
    return words + [word for name, word in switches.items() if given[name]]


def _build(context: str, given: dict[str, Any]) -> str:
    from ...engine import buildkit, images
    from ...engine.engine import Engine

    known = library(given["quiet"])
    path = given["file"] or f"{context}/Dockerfile"
    text, is_in_place = ("", False) if context == "-" else _dockerfile(path)
    pairs = (values.variable(each, observe.environment(), "--build-arg") for each in given["build_arg"])
    arguments = {name: value for pair in pairs for name, value in pair.items()}
    engine = Engine()
    with tempfile.TemporaryDirectory(dir=engine.places.data) as scratch, open(f"{scratch}/stdin", "w+b", 0) as copy:
        if context == "-":
            source = _on_stdin(given["file"], copy, scratch)
        else:
            source = _in_directory(context, path, text, is_in_place, scratch)
        exchange = images.Exchange(engine, known)
        return buildkit.build(exchange, source, given["tag"], arguments, _buildkits_words(given))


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
@click.option("--push", is_flag=True, help="Then send it to the registry of each name.")
@click.option("--iidfile", type=click.File("w"), help="Write the image's ID to this file.")
@click.option("--progress", metavar="TYPE", help="auto, plain or tty.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the image's ID.")
@click.option("--rm", "--force-rm", "--load", is_flag=True, expose_value=False, help="These always hold.")
@platform_option
@click.argument("context", type=click.Path(exists=True, allow_dash=True))
@click.pass_context
def build(ctx: click.Context, /, context: str, **given: Any) -> None:
    """Build an image into your store.

    With `-` as the context, stdin holds a Dockerfile or a tar archive of the context.
    """
    if context != "-" and not os.path.isdir(context):
        raise SdockerError(f"the context {context} is not a directory", f"for an archive, write `build - < {context}`")
    if given["push"] and not given["tag"]:
        raise SdockerError("--push needs a name to push to", "add -t REGISTRY/NAME")
    image_id = _build(context, given)
    if given["iidfile"]:
        given["iidfile"].write(image_id)
    if given["push"]:
        # With -q, stdout has only the ID.
        with contextlib.redirect_stdout(sys.stderr):
            for name in given["tag"]:
                ctx.invoke(push, image=name, quiet=given["quiet"])
    tagged = [f"Successfully tagged {references.parse(name).short}" for name in given["tag"]]
    for line in [image_id] if given["quiet"] else tagged:
        click.echo(line)
