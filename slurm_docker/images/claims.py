"""Lets one of all the tasks that want an image fetch it, on whatever nodes they are, with no lock.

A claim is a numbered file that only one task can create, and that it rewrites every second. When it stops changing,
whoever creates the next number takes over. At worst two tasks do the same work.
"""

import contextlib
import hashlib
import os
import random
import shutil
import time
from collections.abc import Callable

from ..common.errors import SdockerError
from ..common.units import architecture
from . import pins, staging
from .index import Store, listed

DEAD_SECONDS = 10
TELL_SECONDS = 2
FAILED = "failed\0"


def _latest(directory: str) -> tuple[int, str]:
    """Returns the latest claim's number and text. The number is -1 if there is none."""
    number = max((int(name) for name in listed(directory) if name.isdecimal()), default=-1)
    with contextlib.suppress(OSError), open(f"{directory}/{number}", errors="replace") as file:
        return number, file.read()
    return number, ""


def _create(directory: str, number: int) -> bool:
    with contextlib.suppress(FileExistsError, FileNotFoundError):
        os.makedirs(directory, exist_ok=True)
        os.close(os.open(f"{directory}/{number}", os.O_CREAT | os.O_EXCL, 0o666))
        return True
    return False


def _hold(path: str, work: Callable[[Callable[[str], None]], None], progress: Callable[[str], None]) -> None:
    lines = [""]

    def note(text: str) -> None:
        with open(path, "w", errors="replace") as file:
            file.write(text)

    def tell(line: str) -> None:
        lines[0] = line
        progress(line)

    try:
        with staging.repeating(lambda: note(f"{time.time()}\0{os.uname().nodename}\0{lines[0]}")):
            work(tell)
    except SdockerError as error:
        with contextlib.suppress(OSError):
            note(f"{FAILED}{error.message}\0{error.hint}")
        raise
    shutil.rmtree(os.path.dirname(path), ignore_errors=True)


def once(
    store: Store, name: str, work: Callable[[Callable[[str], None]], None], progress: Callable[[str], None]
) -> None:
    """Returns when this task or another has done the work, which is given a function for its progress."""
    # A node of another architecture fetches another image by this name.
    key = hashlib.sha256(os.fsencode(f"{architecture()} {name}")).hexdigest()[:32]
    directory = f"{pins.make_directory(store, 'claims')}/{key}"
    seen = None
    changed = time.monotonic()
    told = 0.0
    pause = 0.05
    while True:
        number, text = latest = _latest(directory)
        if seen and number < 0:
            return
        if seen and text.startswith(FAILED):
            raise SdockerError(*text.split("\0", 2)[1:])
        if latest != seen:
            changed = time.monotonic()
        is_free = number < 0 or text.startswith(FAILED) or time.monotonic() > changed + DEAD_SECONDS
        if is_free and _create(directory, number + 1):
            _hold(f"{directory}/{number + 1}", work, progress)
            return
        if not seen:
            progress(f"waiting for another task's fetch of {name}")
        elif time.monotonic() > told + TELL_SECONDS and (line := "".join(text.split("\0")[2:])):
            told = time.monotonic()
            progress(line)
        seen = latest
        # A thousand nodes may be waiting.
        pause = min(2 * pause, 1)
        time.sleep(pause * random.uniform(0.5, 1.5))
