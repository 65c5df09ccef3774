"""Writes and reads the store's squashfs files, through the programs of squashfs-tools-ng."""

import os
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence

from ..common import programs, streams
from ..common.errors import SdockerError
from . import attributes, layering, tree
from .layering import Member, Merge, Source
from .tree import DAMAGED, Directory, Metadata

COMPRESSION = ("--compressor=zstd", "--comp-extra=level=1")
# Only version 1 of the store wrote this.
OPAQUE_ATTRIBUTE = "SCHILY.xattr.user.overlay.opaque"
# A record of `rdsquashfs --describe`. It quotes a name that has a space or a quote, and escapes only quotes.
DESCRIBED = re.compile(
    r'^(?P<kind>\w+) (?:"(?P<quoted>(?:\\"|[^"])*)"|(?P<plain>[^ "]+))'
    r" (?P<mode>0[0-7]*) (?P<uid>\d+) (?P<gid>\d+)(?P<rest>.*)$",
    re.MULTILINE,
)


def _for_mounting(members: Iterable[Member]) -> Iterator[Member]:
    for info, content in members:
        info.pax_headers = attributes.for_mounting(info.pax_headers)
        yield info, content


def pack(path: str, members: Iterable[Member]) -> None:
    archive = streams.gathered(streams.archive(_for_mounting(members)))
    jobs = len(os.sched_getaffinity(0))
    with open(path, "ab") as file:
        argv = ["tar2sqfs", "--quiet", "--force", *COMPRESSION, f"--num-jobs={jobs}", f"/proc/self/fd/{file.fileno()}"]
        try:
            programs.run(argv, DAMAGED, archive, pass_fds=[file.fileno()])
        except SdockerError as error:
            # It calls a full disk an I/O error. Our own write gets the real cause.
            if error.message.startswith("tar2sqfs failed"):
                file.write(bytes(2**20))
                os.fsync(file.fileno())
            raise


def write(path: str, merge: Merge) -> None:
    merge.run(lambda members: pack(path, members))


def members(path: str, fds: Sequence[int] = ()) -> Iterator[Member]:
    """Yields a file's members in OCI's form."""
    archive = programs.output(["sqfs2tar", path], f"is {path} whole? Copy or make it again", pass_fds=fds)
    for info, content in streams.entries(archive):
        is_opaque = OPAQUE_ATTRIBUTE in info.pax_headers
        info.pax_headers = attributes.kept(info.pax_headers)
        if info.ischr() and (info.devmajor, info.devminor) == (0, 0):
            yield layering.whiteout(info.name)
        else:
            yield info, content
        if is_opaque:
            yield layering.opaque_mark(info.name)


def source(path: str, fds: Sequence[int] = ()) -> Source:
    return lambda: members(path, fds)


def _described(path: str) -> Iterator[tarfile.TarInfo]:
    text = b"".join(programs.output(["rdsquashfs", "--describe", path], f"is {path} whole? Copy or make it again"))
    for record in DESCRIBED.finditer(text.decode(errors="surrogateescape")):
        name = record["plain"] or record["quoted"].replace('\\"', '"')
        kind = tarfile.DIRTYPE if record["kind"] == "dir" else tarfile.REGTYPE
        if record["kind"] == "nod" and record["rest"] == " c 0 0":
            kind = tarfile.CHRTYPE
        yield layering.header(name, kind, Metadata(int(record["mode"], 8), int(record["uid"]), int(record["gid"])))


def listing(paths: Sequence[str]) -> Directory:
    """The names, modes and owners that a stack of files shows, whose lowest comes first. No content is read."""
    root = Directory()
    for path in reversed(paths):
        layer = tree.Layer()
        for info in _described(path):
            layer.add(info)
        tree.put_below(root, layer.root)
    return root


def unpack(sources: Sequence[Source], directory: str) -> None:
    """Extracts an image's files into an empty directory, as the caller's own, and without devices."""

    def extract(merged: Iterator[Member]) -> None:
        programs.run(["find", ".", "-mindepth", "1", "-delete"], "try again", cwd=directory)
        archive = streams.gathered(streams.archive(_without_devices(merged)))
        argv = ["tar", "--extract", "--preserve-permissions", "--no-same-owner", "--xattrs", "--xattrs-include=user.*"]
        programs.run(argv, "is the node's disk full?", archive, cwd=directory)

    Merge(sources).run(extract)


def _without_devices(merged: Iterable[Member]) -> Iterator[Member]:
    devices = set()
    for info, content in merged:
        if info.ischr() or info.isblk() or (info.islnk() and info.linkname in devices):
            devices.add(info.name)
        else:
            yield info, content
