"""Opens mount sources with the caller's own rights."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from ..common.errors import SdockerError, tell
from ..common.frozen import dataclass
from ..plan.mounts import source_refusal
from ..wire import config, run
from ..wire.values import Mount


@dataclass(frozen=True)
class Source:
    fd: int
    kind: Literal["directory", "file"]

    @property
    def path(self) -> str:
        return os.readlink(f"/proc/self/fd/{self.fd}")


# None stands for a source that is left out.
Opened = Mapping[Mount, Source | None]


def _open(path: str) -> Source:
    fd = os.open(path, os.O_PATH)
    try:
        is_directory = stat.S_ISDIR(os.fstat(fd).st_mode)
        if is_directory:
            # A plain O_PATH open stops short of an automount.
            inner = os.open(f"{path}/.", os.O_PATH)
            os.close(fd)
            fd = inner
        elif not os.access(path, os.R_OK) and not os.access(path, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError:
        os.close(fd)
        raise
    return Source(fd, "directory" if is_directory else "file")


def _refusal(path: str, error: OSError) -> SdockerError:
    missing = isinstance(error, FileNotFoundError)
    hint = "create it first; it must exist on this node" if missing else "a container reaches only what you can reach"
    return SdockerError(f"can't mount {path}: {error.strerror}", hint)


def check(mounts: Sequence[Mount], creatable: Sequence[str]) -> None:
    """Before anything slow happens."""
    for mount in mounts:
        if mount.kind == "bind" and mount.origin == "user":
            try:
                os.close(_open(mount.source).fd)
            except OSError as error:
                if not (isinstance(error, FileNotFoundError) and mount.source in creatable):
                    raise _refusal(mount.source, error) from None


def is_left_out(mount: Mount) -> bool:
    """What the user didn't ask for is mounted only if they can reach it."""
    if mount.kind == "bind" and mount.origin != "user":
        try:
            os.close(_open(mount.source).fd)
        except OSError:
            return True
    return False


def described(sources: Opened) -> dict[str, run.Source]:
    """For the keeper. The site's rules hold for where a source really leads, whatever path the request named."""
    policy = config.read()
    found = {}
    for mount, source in sources.items():
        if source:
            if refusal := source_refusal(source.path, mount.origin, policy):
                raise refusal
            status = os.fstat(source.fd)
            found[mount.target] = run.Source(source.path, source.kind == "file", status.st_dev, status.st_ino)
    return found


def make_directories(path: str, undo: contextlib.ExitStack) -> None:
    if not os.path.lexists(path):
        make_directories(os.path.dirname(path), undo)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            undo.callback(_remove_if_empty, path)


def _remove_if_empty(path: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)


@contextlib.contextmanager
def opened(mounts: Sequence[Mount], creatable: Sequence[str]) -> Iterator[Opened]:
    """A handle for each bind. As with Docker's -v, a missing source is created, and removed again on failure."""
    with contextlib.ExitStack() as handles, contextlib.ExitStack() as undo:
        sources: dict[Mount, Source | None] = {}
        for mount in (mount for mount in mounts if mount.kind == "bind"):
            try:
                if mount.source in creatable:
                    make_directories(mount.source, undo)
                sources[mount] = source = _open(mount.source)
                handles.callback(os.close, source.fd)
            except OSError as error:
                if mount.source in creatable and not os.path.lexists(mount.source):
                    cause = f"can't mount {mount.source}: it doesn't exist, and can't be created: {error.strerror}"
                    raise SdockerError(cause, "check its spelling; it must exist on this node") from None
                if mount.origin == "user":
                    raise _refusal(mount.source, error) from None
                if mount.origin == "default":
                    tell(f"warning: {mount.source} is not mounted: {error.strerror}")
                sources[mount] = None
        yield sources
        undo.pop_all()
