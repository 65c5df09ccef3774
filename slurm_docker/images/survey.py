"""What a mount must know of a squashfs file in advance: the paths that are closed to their owner, and the ids.

Finding these takes a walk through all of it. So a file of ours has them after its end, where no other program looks.
"""

import contextlib
import json
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..common import programs
from ..common.errors import SdockerError
from ..common.frozen import dataclass, field
from . import sif

if TYPE_CHECKING:
    import tarfile

    from .merger import Member

MARK = b"sdocker survey 1\n"
MAX_SIZE = 16 * 2**20
# A loop device reads only whole blocks.
BLOCK = 4096
# The counts of inodes and of ids, and the file system's length.
SUPERBLOCK = struct.Struct("<4xI18xH12xQ")
# Each takes some 0.1 ms of a job's first start. A store of Nix's or Go's has such directories by the ten thousand.
MAX_CLOSED = 2000
# Of a larger file that another program wrote, and that has one owner as enroot's have, only the top is listed.
MAX_LISTED, LISTED_DEPTH = 20000, 3
# In the lines of `unsquashfs -lln`.
OWNERS = re.compile(rb"^\S{10} (\d+)/(\d+) ", re.MULTILINE)
CLOSED = re.compile(rb"^(?:d(?!rw[xs])|--)[^\n]*? squashfs-root/(.*)$", re.MULTILINE)


def needed_bits(is_directory: bool) -> int:
    """A file that its owner can't write to is left so, as it may have been made read-only on purpose."""
    return stat.S_IRWXU if is_directory else stat.S_IRUSR


def opened(mode: int, is_directory: bool) -> int:
    """Returns the mode that a closed path has inside a container."""
    return mode | (stat.S_IRWXU if is_directory else stat.S_IRUSR | stat.S_IWUSR)


def _nearest_the_top(paths: Iterable[str]) -> list[str]:
    return sorted(paths, key=lambda path: (path.count("/"), path))[:MAX_CLOSED]


@dataclass(frozen=True)
class Survey:
    closed: list[str] = field(default_factory=list)
    uids: set[int] = field(default_factory=set)
    gids: set[int] = field(default_factory=set)
    # Where the file system starts, in an image that is one file.
    offset: int = 0
    # Whether a file's tree has been left unlisted, so that its ids are missing.
    lacks_ids: bool = False

    def _note(self, info: "tarfile.TarInfo") -> None:
        self.uids.add(info.uid)
        self.gids.add(info.gid)
        if (info.isdir() or info.isreg() or info.islnk()) and needed_bits(info.isdir()) & ~info.mode:
            self.closed.append(info.name)

    def noting(self, members: Iterable["Member"]) -> Iterator["Member"]:
        for info, content in members:
            self._note(info)
            yield info, content

    def append_to(self, path: str) -> None:
        text = json.dumps([_nearest_the_top(self.closed), sorted(self.uids), sorted(self.gids)])
        with open(path, "r+b") as file:
            file.seek(SUPERBLOCK.unpack(file.read(SUPERBLOCK.size))[2])
            file.write(MARK + text.encode())
            file.write(bytes(-file.tell() % BLOCK))


def _listed(fd: int, offset: int, *options: str) -> Survey:
    argv = ["unsquashfs", "-lln", "-processors", "1", "-data-queue", "1", "-frag-queue", "1", *options]
    argv += ["-offset", str(offset)]
    lines = b"".join(programs.output([*argv, f"/proc/self/fd/{fd}"], "", pass_fds=[fd]))
    owners = {*OWNERS.findall(lines)}
    closed = [*map(os.fsdecode, CLOSED.findall(lines))]
    return Survey(closed, {int(uid) for uid, _ in owners}, {int(gid) for _, gid in owners})


def _offset(fd: int) -> int:
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        return 0 if file.read(SUPERBLOCK.size).startswith(sif.SQUASHFS_MAGIC) else sif.offset_in(file.name)


def _of_file(fd: int, offset: int, needs_ids: bool) -> Survey:
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        file.seek(offset)
        inodes, id_count, length = SUPERBLOCK.unpack(file.read(SUPERBLOCK.size))
        file.seek(offset + length)
        if file.read(len(MARK)) == MARK:
            with contextlib.suppress(ValueError, TypeError):
                closed, uids, gids = json.loads(file.read(MAX_SIZE).rstrip(b"\0"))
                return Survey([*map(str, closed)], {*map(int, uids)}, {*map(int, gids)})
    # Apptainer opens no closed path either, so a SIF file's start need not wait for a listing.
    if offset and not needs_ids:
        return Survey(lacks_ids=True)
    if inodes > MAX_LISTED and id_count <= 1:
        # unsquashfs 4.4 lacks this option.
        with contextlib.suppress(programs.Failed):
            return _listed(fd, offset, "-max-depth", str(LISTED_DEPTH))
    return _listed(fd, offset)


def of_image(parts: Iterable[int], needs_ids: bool = False) -> Survey:
    """`parts` are descriptors of its files. A higher one may have opened or removed a path that a lower one lists."""
    found = []
    offset = 0
    for fd in parts:
        # A damaged file is reported when it is mounted, and a directory has no survey.
        with contextlib.suppress(SdockerError, OSError, ValueError, struct.error):
            offset = _offset(fd)
            found.append(_of_file(fd, offset, needs_ids))
    return Survey(
        closed=_nearest_the_top({path for part in found for path in part.closed}),
        uids={uid for part in found for uid in part.uids},
        gids={gid for part in found for gid in part.gids},
        offset=offset,
        lacks_ids=any(part.lacks_ids for part in found),
    )
