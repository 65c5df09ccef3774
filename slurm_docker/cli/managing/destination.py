"""Where `save` and `export` put what they write."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterable, Iterator

import click

from ...common.errors import SdockerError


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """A file to write, which then takes the path's place: whole or not at all."""
    partial = os.path.join(os.path.dirname(path), f".{os.path.basename(path)[:200]}.{os.getpid()}")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        open(partial, "wb").close()
        yield partial
        os.rename(partial, path)
    except OSError as error:
        raise SdockerError(f"can't write {path}: {error.strerror}", "nothing was saved; choose another place") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def write_archive(path: str | None, archive: Iterable[bytes]) -> None:
    if not path and sys.stdout.isatty():
        raise SdockerError("an archive can't go to a terminal", "name a file with -o FILE, or pipe it")
    if path and os.path.isdir(path):
        raise SdockerError(f"can't write {path}: it is a directory", "name a file")
    is_stream = not path or (os.path.exists(path) and not os.path.isfile(path))
    with contextlib.nullcontext(path or "-") if is_stream else replacing(path or "") as place:  # noqa: SIM117
        with click.open_file(place, "wb") as file:
            file.writelines(archive)
