"""Packs and reads squashfs files with squashfs-tools-ng, for systems whose squashfs-tools is older than 4.6."""

import os
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence

from ..common import programs, streams
from . import merger
from .merger import Member
from .tree import Metadata

# A record of `rdsquashfs --describe`. It quotes a name that has a space or a quote, and escapes only quotes.
DESCRIBED = re.compile(
    r'^(?P<kind>\w+) (?:"(?P<quoted>(?:\\"|[^"])*)"|(?P<plain>[^ "]+))'
    r" (?P<mode>0[0-7]*) (?P<uid>\d+) (?P<gid>\d+)(?P<rest>.*)$",
    re.MULTILINE,
)


def pack(fd: int, archive: Iterable[bytes], level: int, hint: str, compressor: str = "zstd") -> None:
    argv = ["tar2sqfs", "--quiet", "--force", f"--compressor={compressor}", f"--comp-extra=level={level}"]
    argv += [f"--num-jobs={len(os.sched_getaffinity(0))}", f"/proc/self/fd/{fd}"]
    programs.run(argv, hint, archive, pass_fds=[fd])


def content_of(path: str, name: str, hint: str) -> Iterator[bytes]:
    return programs.output(["rdsquashfs", "--cat", name, path], hint)


def names_in(path: str, directory: str, hint: str) -> list[str]:
    lines = os.fsdecode(b"".join(programs.output(["rdsquashfs", "--list", directory, path], hint)))
    return re.findall(r"^\S{10} +\d+/\d+ +\S+ (.+?)(?: -> .*)?$", lines, re.MULTILINE)


def headers(path: str, hint: str) -> Iterator[tarfile.TarInfo]:
    """Tells only directories, whiteouts and other files apart."""
    text = b"".join(programs.output(["rdsquashfs", "--describe", path], hint))
    for record in DESCRIBED.finditer(text.decode(errors="surrogateescape")):
        name = record["plain"] or record["quoted"].replace('\\"', '"')
        kind = tarfile.DIRTYPE if record["kind"] == "dir" else tarfile.REGTYPE
        if record["kind"] == "nod" and record["rest"] == " c 0 0":
            kind = tarfile.CHRTYPE
        yield merger.header(name, kind, Metadata(int(record["mode"], 8), int(record["uid"]), int(record["gid"])))


def entries(path: str, hint: str, fds: Sequence[int] = ()) -> Iterator[Member]:
    return streams.entries(programs.output(["sqfs2tar", path], hint, pass_fds=fds))
