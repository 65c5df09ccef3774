"""Saves what a command has left below the path of the user's home, which inside was no mount of the real one."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator

from ..common import forks
from ..common.errors import SdockerError
from ..rootfs import changes
from ..rootfs.namespaces import Namespaces
from ..wire.operations import CHANGED
from .container import Container
from .storage import Files

DIRECTORY = "sdocker-output"
# The kernel stamps files by a clock that lags by up to a tick.
CLOCK_LAG_NS = 20 * 10**6


def _left(files: Files, inside: str, since_ns: int) -> Iterator[str]:
    """Yields the names, below that directory, of the files that were written. Settings and caches don't count."""
    top = f"{files.directory}/upper{inside}"
    # A link on the way would lead out of the container's changes.
    if os.path.realpath(top) != os.path.realpath(f"{files.directory}/upper") + inside:
        return
    for kind, name in changes.of_directory(top):
        path = os.fsdecode(name)
        is_output = not path.startswith(".") and "__pycache__" not in path.split("/")
        if kind == CHANGED and is_output and f"{inside[1:]}/{path}" not in files.traces:
            status = os.lstat(f"{top}/{path}")
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and status.st_ctime_ns > since_ns:
                yield path


def _copy(files: Files, inside: str, since_ns: int, destination: str) -> forks.Answer:
    with forks.doing(f"copy them to {destination}", ""):
        for path in _left(files, inside, since_ns):
            os.makedirs(os.path.dirname(target := f"{destination}/{path}"), exist_ok=True)
            shutil.copy2(f"{files.directory}/upper{inside}/{path}", target, follow_symlinks=False)
    return forks.Answer()


def save(container: Container, files: Files, namespaces: Namespaces) -> str:
    """Returns the line to tell the user, if there was anything."""
    home = namespaces.user.home
    inside = container.built.home if container.plan.identity.home == home else home
    since_ns = container.started_ns - CLOCK_LAG_NS
    if not inside.strip("/") or not home:
        return ""
    with contextlib.suppress(PermissionError):
        if not any(_left(files, inside, since_ns)):
            return ""
    destination = f"{home}/{DIRECTORY}/{container.plan.allocation.job}-{container.id[:12]}"

    def copy() -> forks.Answer:
        namespaces.enter_stage()
        return _copy(files, inside, since_ns, destination)

    try:
        forks.call(copy, namespaces.users, namespaces.stage, seconds=None)
    except SdockerError as error:
        return f"error: the command wrote files below {home}, which was not mounted, and we {error.message}"
    if not os.path.isdir(destination):
        return ""
    return f"{home} was not mounted, so the files that the command wrote there are in {destination}"
