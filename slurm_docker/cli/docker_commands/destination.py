"""Where `save` and `export` put what they write."""

import contextlib
import os
import sys
from collections.abc import Iterable

import click

from ...common.errors import SdockerError


def replacing(path: str) -> contextlib.AbstractContextManager[str]:
    """Gives a file to write, which then takes the path's place: whole or not at all."""
    from ...images import replacing

    return replacing.file(path)


def write_archive(path: str | None, archive: Iterable[bytes]) -> None:
    if not path and sys.stdout.isatty():
        raise SdockerError("an archive can't go to a terminal", "name a file with -o FILE, or pipe it")
    if path and os.path.isdir(path):
        raise SdockerError(f"can't write {path}: it is a directory", "name a file")
    is_stream = not path or (os.path.exists(path) and not os.path.isfile(path))
    with contextlib.nullcontext(path or "-") if is_stream else replacing(path or "") as place:  # noqa: SIM117
        with click.open_file(place, "wb") as file:
            file.writelines(archive)
