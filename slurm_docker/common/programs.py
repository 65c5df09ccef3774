"""The outside programs that unpack and pack images."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import IO, Any

from . import streams
from .errors import SdockerError

# The programs whose package has another name than they do.
PACKAGES = {
    "mksquashfs": "squashfs-tools",
    "unsquashfs": "squashfs-tools",
    "pasta": "passt",
}


class Failed(SdockerError):
    """A program ran, and reported a failure."""


def find(name: str) -> str | None:
    """Looks first beside Python, since a conda environment has its programs there and may not be activated."""
    directories = [*os.get_exec_path(), "/usr/local/bin", "/usr/bin", "/usr/sbin"]
    own = os.path.dirname(sys.executable)
    if own not in directories:
        directories.insert(0, own)
    return shutil.which(name, path=os.pathsep.join(directories))


def version(name: str, option: str) -> tuple[int, ...]:
    """Returns the numbers that a program prints for this option, or none if it is not installed."""
    program = find(name)
    if program is None:
        return ()
    printed = subprocess.run([program, option], capture_output=True, check=False).stdout
    numbers = re.search(rb" (\d+(?:\.\d+)+)", printed)
    return tuple(map(int, numbers[1].split(b"."))) if numbers else ()


def how_to_get(package: str) -> str:
    # The environment that sdocker runs from may not be the active one.
    where = f"-p {sys.prefix} " if os.path.isdir(f"{sys.prefix}/conda-meta") else ""
    return f"ask the admins for the package {package}, or run `micromamba install {where}-c conda-forge {package}`"


def require(name: str) -> str:
    program = find(name)
    if program is None:
        message = f"this needs {name}, which is not installed on {os.uname().nodename}"
        raise SdockerError(message, how_to_get(PACKAGES.get(name, name)))
    return program


def _widen(pipe: Any) -> None:
    """Lets a pipe hold a few chunks, so that its two ends work side by side. A user may have no room left for that."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4 * streams.CHUNK)


def feed(pipe: IO[bytes], chunks: Iterable[bytes], failures: list[BaseException]) -> None:
    try:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError), pipe:
            for chunk in chunks:
                pipe.write(chunk)
    except BaseException as error:
        failures.append(error)


def run(argv: Sequence[str], hint: str, given: Iterable[bytes] = (), **options: Any) -> None:
    """Runs a program for its effect, and feeds it `given`."""
    for _ in output(argv, hint, given, **options):
        pass


def output(
    argv: Sequence[str], hint: str, given: Iterable[bytes] = (), fatal: str = "", **options: Any
) -> Generator[bytes, None, None]:
    """Yields what the program prints when it is fed `given`. Closing the generator ends the program.

    A complaint that matches the pattern `fatal` counts as a failure, whatever the program's status is.
    """
    failures: list[BaseException] = []
    with open(os.memfd_create("errors"), "w+b") as errors:
        pipe = subprocess.PIPE
        process = subprocess.Popen([require(argv[0]), *argv[1:]], stdin=pipe, stdout=pipe, stderr=errors, **options)
        _widen(process.stdin)
        _widen(process.stdout)
        feeder = threading.Thread(target=feed, args=(process.stdin, given, failures), daemon=True)
        feeder.start()
        assert process.stdout
        try:
            with process.stdout:
                yield from streams.chunks_of(process.stdout)
        except BaseException:
            process.kill()
            process.wait()
            raise
        feeder.join()
        process.wait()
        if failures:
            raise failures[0]
        errors.seek(0)
        complaints = errors.read().decode(errors="replace").strip()
    if fatal and (match := re.search(fatal, complaints)):
        raise Failed(f"{argv[0]} failed: {match[0]}", hint)
    if process.returncode:
        # squashfs-tools may warn of other things before it names the cause.
        cause = complaints.rpartition("FATAL ERROR:")[2].strip().partition("\n")[0]
        raise Failed(f"{argv[0]} failed: {cause or f'status {process.returncode}'}", hint)
