"""Takes sdocker's own traces out of a container's files: mount points, the driver's links, the caller's account."""

import contextlib
import hashlib
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping

from ..images.merger import Member
from ..images.survey import opened
from ..wire.operations import Trace

MAX_SIZE = 16 * 2**20


def _without_our_lines(content: bytes, trace: Trace) -> bytes:
    """Replaces each line that sdocker added by the earlier line of that name, or else removes it."""
    ours = {*map(os.fsencode, trace.lines)}
    earlier = (line for line in bytes.fromhex(trace.original or "").split(b"\n") if line not in ours)
    by_name = {line.partition(b":")[0]: line for line in earlier}
    lines = (by_name.get(line.partition(b":")[0]) if line in ours else line for line in content.split(b"\n"))
    return b"\n".join(line for line in lines if line is not None)


def _is_as_in_image(info: tarfile.TarInfo, data: bytes, image: str) -> bool:
    with contextlib.suppress(OSError):
        status = os.lstat(path := f"{image}/{info.name}")
        if (status.st_mode, status.st_size) == (stat.S_IFREG | info.mode, len(data)):
            with open(path, "rb") as file:
                return file.read() == data
    return False


def _users_part(info: tarfile.TarInfo, content: Iterable[bytes], trace: Trace, image: str) -> Member | None:
    if not (info.isreg() or info.issym()) or info.size > MAX_SIZE:
        return info, content
    data = os.fsencode(info.linkname) if info.issym() else b"".join(content)
    if hashlib.sha256(data).hexdigest() == trace.digest:
        if trace.original is None:
            return None
        # What we replaced may be the work of an earlier step.
        data = bytes.fromhex(trace.original)
    if info.issym():
        return info, ()
    data = _without_our_lines(data, trace)
    info.size = len(data)
    return None if _is_as_in_image(info, data, image) else (info, [data])


def removed(
    members: Iterable[Member], traces: Mapping[str, Trace], image: str, left_out: list[str]
) -> Iterator[Member]:
    """`members` has each directory before what is in it, and `image` is the path of the image's own files.

    `left_out` gets the names of the files that were only ours.
    """
    # Directories of ours, which count only once the user has something in them.
    waiting: dict[str, tarfile.TarInfo] = {}
    for info, content in members:
        trace = traces.get(info.name)
        if trace and info.isdir() and not trace.digest:
            waiting[info.name] = info
            continue
        member = _users_part(info, content, trace, image) if trace else (info, content)
        if member is None:
            left_out.append(info.name)
            continue
        for parent in [name for name in waiting if info.name.startswith(f"{name}/")]:
            yield waiting.pop(parent), ()
        yield member


def with_modes(members: Iterable[Member], modes: Mapping[str, int]) -> Iterator[Member]:
    """Gives the paths that we have opened to their owner their modes back, unless the user has set others."""
    for info, content in members:
        if info.name in modes and info.mode & 0o7777 == opened(modes[info.name], info.isdir()):
            info.mode = modes[info.name]
        yield info, content
