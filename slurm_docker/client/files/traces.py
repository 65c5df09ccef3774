"""Takes sdocker's own traces out of a container's files: mount points, the driver's links, the caller's account."""

import hashlib
import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping

from ...store.layering import Member
from ...wire.operations import Trace

MAX_SIZE = 16 * 2**20


def _without_our_lines(content: bytes, trace: Trace) -> bytes:
    """Each of ours gives way to the image's line of that name, if it had one."""
    ours = {*map(os.fsencode, trace.lines)}
    original = {line.partition(b":")[0]: line for line in bytes.fromhex(trace.original or "").split(b"\n")}
    lines = (original.get(line.partition(b":")[0]) if line in ours else line for line in content.split(b"\n"))
    return b"\n".join(line for line in lines if line is not None)


def _users_part(info: tarfile.TarInfo, content: Iterable[bytes], trace: Trace, is_whole: bool) -> Member | None:
    if not (info.isreg() or info.issym()) or info.size > MAX_SIZE:
        return info, content
    data = os.fsencode(info.linkname) if info.issym() else b"".join(content)
    if hashlib.sha256(data).hexdigest() != trace.digest:
        data = _without_our_lines(data, trace) if trace.lines else data
    elif is_whole and trace.original is not None:
        data = bytes.fromhex(trace.original)
    else:
        return None
    if info.issym():
        return info, ()
    info.size = len(data)
    return info, [data]


def removed(members: Iterable[Member], traces: Mapping[str, Trace], is_whole: bool) -> Iterator[Member]:
    """`members` has each directory before what is in it. With `is_whole`, what we have replaced is put back."""
    # Directories of ours, which count only once the user has something in them.
    waiting: dict[str, tarfile.TarInfo] = {}
    for info, content in members:
        trace = traces.get(info.name)
        if trace and info.isdir() and not trace.digest:
            waiting[info.name] = info
        elif member := _users_part(info, content, trace, is_whole) if trace else (info, content):
            for parent in [name for name in waiting if info.name.startswith(f"{name}/")]:
                yield waiting.pop(parent), ()
            yield member
