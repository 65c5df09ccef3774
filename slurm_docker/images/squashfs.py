"""Writes and reads squashfs files."""

import contextlib
import functools
import os
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType

from ..common import programs, streams
from ..common.errors import SdockerError
from . import attributes, merger, sif, squashfs_ng, squashfs_tools, tree
from .merger import Member, Merge, Source
from .survey import Survey
from .tree import DAMAGED, Directory

# Only version 1 of the store wrote this.
OPAQUE_ATTRIBUTE = "SCHILY.xattr.user.overlay.opaque"
# Before this version, unsquashfs leaves extended attributes out of a pseudo file.
OLDEST_TOOLS = (4, 6)
# Before this version, tar2sqfs writes empty directories that squashfuse 0.1.103 misreads.
OLDEST_NG = (1, 1, 3)
LATEST_TIME = 2**32 - 1


@functools.cache
def toolset() -> ModuleType:
    """Returns the module for the programs that this node has, or raises an error that says what to install."""
    if programs.version("unsquashfs", "-version") >= OLDEST_TOOLS:
        return squashfs_tools
    if programs.version("tar2sqfs", "--version") >= OLDEST_NG:
        return squashfs_ng
    raise SdockerError(
        f"this needs squashfs-tools 4.6 or later, which is not installed on {os.uname().nodename}",
        f"{programs.how_to_get('squashfs-tools')}; squashfs-tools-ng 1.1.3 or later will do too",
    )


def _hint_for(path: str) -> str:
    return f"is {path} whole? Copy or make it again"


def _for_mounting(members: Iterable[Member]) -> Iterator[Member]:
    for info, content in members:
        info.pax_headers = attributes.for_mounting(info.pax_headers)
        # mksquashfs would look these names up among the node's accounts.
        info.uname = info.gname = ""
        info.mtime = min(max(0, int(info.mtime)), LATEST_TIME)
        if info.name != ".":
            yield info, content


def pack(path: str, members: Iterable[Member], level: int = 1, hint: str = DAMAGED, compressor: str = "zstd") -> None:
    """Writes the members to a file, at this level of compression. The hint is for a failure of the program."""
    survey = Survey()
    archive = streams.gathered(streams.archive(survey.noting(_for_mounting(members))))
    with open(path, "ab") as file:
        try:
            toolset().pack(file.fileno(), archive, level, hint, compressor)
        except programs.Failed:
            # The programs don't tell a full disk from other trouble. Our own write gets the real cause.
            file.write(bytes(2**20))
            os.fsync(file.fileno())
            raise
    survey.append_to(path)


def write(path: str, merge: Merge) -> None:
    merge.run(lambda members: pack(path, members))


def bare_content(path: str) -> Iterator[bytes]:
    """Yields the squashfs that a file has, without what is around it."""
    with open(path, "rb") as file:
        offset, size = sif.locate(file, path) or (0, 0)
        file.seek(offset)
        yield from streams.chunks_of(file, size)


@contextlib.contextmanager
def readable(path: str) -> Iterator[str]:
    """Gives a path that this node's programs can read. Those of squashfs-tools-ng can't start at an offset."""
    if toolset() is squashfs_tools or not sif.offset_in(path):
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="sdocker-") as copy:
        copy.writelines(bare_content(path))
        copy.flush()
        yield copy.name


def _entries(path: str, fds: Sequence[int]) -> Iterator[Member]:
    if os.path.isdir(path):
        argv = ["tar", "--create", "--owner=0", "--group=0", "--numeric-owner", "--one-file-system", "-C", path, "."]
        yield from streams.entries(programs.output(argv, "you must be able to read all of its files", pass_fds=fds))
        return
    with readable(path) as file:
        yield from toolset().entries(file, _hint_for(path), fds)


def members(path: str, fds: Sequence[int] = ()) -> Iterator[Member]:
    """Yields the members of a file, or of a directory that stands for one, in OCI's form."""
    for info, content in _entries(path, fds):
        is_opaque = OPAQUE_ATTRIBUTE in info.pax_headers
        info.pax_headers = attributes.kept(info.pax_headers)
        if info.ischr() and (info.devmajor, info.devminor) == (0, 0):
            yield merger.whiteout(info.name)
        else:
            yield info, content
        if is_opaque:
            yield merger.opaque_mark(info.name)


def source(path: str, fds: Sequence[int] = ()) -> Source:
    return lambda: members(path, fds)


def text_of(path: str, name: str) -> str:
    """Returns the text of one of the files inside, or "" if there is none of that name."""
    try:
        content = b"".join(toolset().content_of(path, name, _hint_for(path)))
    except programs.Failed:
        return ""
    return content.decode(errors="replace").replace("\0", "")


def names_in(path: str, directory: str) -> list[str]:
    """Returns the names in one of the directories inside, or none if it is missing."""
    try:
        return list(toolset().names_in(path, directory, _hint_for(path)))
    except programs.Failed:
        return []


def _headers(path: str) -> Iterator[tarfile.TarInfo]:
    if os.path.isdir(path):
        yield from (info for info, _ in _entries(path, ()) if info.name != ".")
        return
    with readable(path) as file:
        yield from toolset().headers(file, _hint_for(path))


def listing(paths: Sequence[str]) -> Directory:
    """The names, modes and owners that a stack of files shows, whose lowest comes first. No content is read."""
    root = Directory()
    for path in reversed(paths):
        layer = tree.Layer()
        for info in _headers(path):
            layer.add(info)
        tree.put_below(root, layer.root)
    return root


def extract(merged: Iterator[Member], directory: str) -> None:
    """Replaces what the directory has with an image's files, as the caller's own, and without devices."""
    programs.run(["find", ".", "-mindepth", "1", "-delete"], "try again", cwd=directory)
    archive = streams.gathered(streams.archive(_without_devices(merged)))
    argv = ["tar", "--extract", "--preserve-permissions", "--no-same-owner", "--xattrs", "--xattrs-include=user.*"]
    programs.run(argv, "is the disk full?", archive, cwd=directory)


def unpack(sources: Sequence[Source], directory: str) -> None:
    Merge(sources).run(lambda merged: extract(merged, directory))


def _without_devices(merged: Iterable[Member]) -> Iterator[Member]:
    devices = set()
    for info, content in merged:
        if info.ischr() or info.isblk() or (info.islnk() and info.linkname in devices):
            devices.add(info.name)
        else:
            yield info, content
