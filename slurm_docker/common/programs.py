"""The outside programs that unpack and pack images."""

import contextlib
import os
import shutil
import subprocess
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from . import streams
from .errors import SdockerError

PACKAGES = {"zstd": "zstd", "skopeo": "skopeo", "tar": "tar", "squashfuse_ll": "squashfuse"}


def require(name: str) -> str:
    program = shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/local/bin:/usr/bin")
    if program is None:
        raise SdockerError(
            f"this needs {name}, which is not installed on {os.uname().nodename}",
            f"ask the admins for the package {PACKAGES.get(name, 'squashfs-tools-ng')}",
        )
    return program


def _feed(pipe: IO[bytes], chunks: Iterable[bytes], failures: list[BaseException]) -> None:
    try:
        with contextlib.suppress(BrokenPipeError), pipe:
            for chunk in chunks:
                pipe.write(chunk)
    except BaseException as error:
        failures.append(error)


def run(argv: Sequence[str], hint: str, given: Iterable[bytes] = (), **options: Any) -> None:
    """Runs a program for its effect, and feeds it `given`."""
    for _ in output(argv, hint, given, **options):
        pass


def output(argv: Sequence[str], hint: str, given: Iterable[bytes] = (), **options: Any) -> Iterator[bytes]:
    """What the program prints when it is fed `given`."""
    failures: list[BaseException] = []
    with open(os.memfd_create("errors"), "w+b") as errors:
        pipe = subprocess.PIPE
        process = subprocess.Popen([require(argv[0]), *argv[1:]], stdin=pipe, stdout=pipe, stderr=errors, **options)
        feeder = threading.Thread(target=_feed, args=(process.stdin, given, failures), daemon=True)
        feeder.start()
        assert process.stdout
        with process.stdout:
            yield from streams.chunks_of(process.stdout)
        feeder.join()
        process.wait()
        if failures:
            raise failures[0]
        if process.returncode:
            errors.seek(0)
            cause = errors.read().decode(errors="replace").strip().partition("\n")[0]
            raise SdockerError(f"{argv[0]} failed: {cause or f'status {process.returncode}'}", hint)
