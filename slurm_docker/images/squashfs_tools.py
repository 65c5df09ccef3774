"""Packs and reads squashfs files with squashfs-tools 4.6 or later.

unsquashfs can't write a tar archive. Its pseudo file holds the same: a record for each name and each extended
attribute, a mark, and then the content of the regular files in the order of their records.
"""

import contextlib
import os
import re
import resource
import tarfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import IO

from ..common import programs, streams
from ..common.errors import SdockerError
from . import attributes, sif
from .merger import Member

# By default the two programs take a quarter of the node's memory, and 512 MiB.
PACKING_MEMORY = ("-mem", "64M")
READING_MEMORY = ("-data-queue", "16", "-frag-queue", "32")
# More would only wait for the archive, and mksquashfs 4.7 would refuse to start with so little memory.
MAX_PROCESSORS = 8
# The owner and mode of the root, and of a directory that has no entry of its own, would depend on the caller.
DEFAULTS = "-root-mode 755 -root-uid 0 -root-gid 0 -root-time 0 -default-mode 755 -default-uid 0 -default-gid 0"
# mksquashfs leaves out an entry with one of these complaints, and still succeeds.
LOSSES = r".*(already exists in the tar file|Could not resolve hardlink|Unrecognised tar xattr).*"

DATA_MARK = b"# START OF DATA - DO NOT MODIFY\n"
NAME = rb"(?:\\.|[^\s\\])+"
INODE = rb"[DRSBCI] -?\d+ [0-7]+ -?\d+ -?\d+"
# The target of a symbolic link is printed as it is. So a record ends only at a newline where another one begins.
RECORD = re.compile(
    rb"(%b) (.+?)\n(?=%b (?:%b[ \n]|L %b\n|x \w+\.[^=]*=)|#\n\Z)" % (NAME, NAME, INODE, NAME), re.DOTALL
)
TYPES = {
    b"D": tarfile.DIRTYPE,
    b"R": tarfile.REGTYPE,
    b"S": tarfile.SYMTYPE,
    b"B": tarfile.BLKTYPE,
    b"C": tarfile.CHRTYPE,
    b"I": tarfile.FIFOTYPE,
}


def pack(fd: int, archive: Iterable[bytes], level: int, hint: str, compressor: str = "zstd") -> None:
    processors = min(len(os.sched_getaffinity(0)), MAX_PROCESSORS)
    argv = ["mksquashfs", "-", f"/proc/self/fd/{fd}", "-tar", "-noappend", "-quiet", "-no-progress", "-mkfs-time", "0"]
    argv += ["-comp", compressor, "-Xcompression-level", str(level), "-processors", str(processors)]
    # That variable would replace the times of newer files.
    env = {name: value for name, value in os.environ.items() if name != "SOURCE_DATE_EPOCH"}
    programs.run([*argv, *PACKING_MEMORY, *DEFAULTS.split()], hint, archive, fatal=LOSSES, pass_fds=[fd], env=env)


def _limit_open_files() -> None:
    """unsquashfs sizes a queue by this limit, and 4.6 fails at the billion that some systems allow."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 4096), hard))


def _unsquashfs(words: Sequence[str], hint: str, fds: Sequence[int] = ()) -> Generator[bytes, None, None]:
    argv = ["unsquashfs", "-strict-errors", *READING_MEMORY, "-processors", "2", *words]
    return programs.output(argv, hint, pass_fds=fds, preexec_fn=_limit_open_files)


def _at_its_offset(path: str) -> list[str]:
    return ["-offset", str(sif.offset_in(path)), path]


def content_of(path: str, name: str, hint: str) -> Iterator[bytes]:
    return _unsquashfs(["-no-wildcards", "-cat", *_at_its_offset(path), name], hint)


def names_in(path: str, directory: str, hint: str) -> list[str]:
    lines = _text(b"".join(_unsquashfs(["-no-wildcards", "-ls", *_at_its_offset(path), directory], hint)))
    return re.findall(rf"^squashfs-root/{re.escape(directory)}/([^/\n]+)$", lines, re.MULTILINE)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _name(escaped: bytes) -> str:
    return _text(re.sub(rb"\\(.)", rb"\1", escaped, flags=re.DOTALL))


def _value(printed: bytes) -> str:
    """Returns an attribute's value. Only one with an unprintable byte is printed as `0t` and octal escapes."""
    decoded = re.sub(rb"\\([0-3][0-7][0-7])", lambda escape: bytes([int(escape[1], 8)]), printed[2:])
    is_encoded = printed.startswith(b"0t") and re.search(rb"[^ -~]", decoded)
    return _text(decoded if is_encoded else printed)


def _header(name: str, description: bytes) -> tarfile.TarInfo | None:
    """Returns None for a socket, which an archive can't hold."""
    info = tarfile.TarInfo(name)
    if description.startswith(b"L "):
        info.type = tarfile.LNKTYPE
        info.linkname = _name(description[2:])
        return info
    kind, mtime, mode, uid, gid, *rest = description.split(b" ", 5)
    info.type = TYPES[kind]
    info.mode = int(mode, 8)
    # These are unsigned, but may be printed with a sign.
    info.mtime, info.uid, info.gid = (int(number) % 2**32 for number in (mtime, uid, gid))
    if info.isreg():
        info.size = int(rest[0].split()[0])
    elif info.issym():
        info.linkname = _text(rest[0])
    elif info.ischr() or info.isblk():
        # The first number also has the upper bits of the minor.
        high, low = map(int, rest[0].split())
        info.devmajor = high & 0xFFF
        info.devminor = (high >> 4) & 0xFFF00 | low
    return None if info.isfifo() and rest == [b"s"] else info


def _headers(records: bytes) -> Iterator[tarfile.TarInfo]:
    """Yields each header once the attributes that follow its record have been read."""
    info = None
    # A hard link has no record of its own metadata.
    targets = {_name(record[2][2:]) for record in RECORD.finditer(records) if record[2].startswith(b"L ")}
    linked: dict[str, tarfile.TarInfo] = {}
    for record in RECORD.finditer(records):
        name, description = _name(record[1]), record[2]
        if description.startswith(b"x "):
            key, _, value = description[2:].partition(b"=")
            if info:
                info.pax_headers = {**info.pax_headers, attributes.PREFIX + _text(key): _value(value)}
            continue
        if info and info.name != "/":
            yield info
        info = _header(name, description)
        if info and info.islnk():
            first = linked.get(info.linkname)
            if first:
                info.mode, info.uid, info.gid, info.mtime = first.mode, first.uid, first.gid, first.mtime
                info.pax_headers = first.pax_headers
            else:
                info = None
        elif info and name in targets:
            linked[name] = info
    if info and info.name != "/":
        yield info


@contextlib.contextmanager
def _pseudo_file(path: str, hint: str, fds: Sequence[int] = ()) -> Iterator[tuple[bytes, IO[bytes]]]:
    """Yields the records, and the stream at the start of the content."""
    with contextlib.closing(_unsquashfs(["-pf", "-", *_at_its_offset(path)], hint, fds)) as chunks:
        stream = streams.as_file(chunks)
        records = bytearray()
        while (line := stream.readline()) not in (DATA_MARK, b""):
            records += line
        if stream.readline() != b"#\n":
            raise SdockerError(f"unsquashfs did not list {path}", hint)
        yield bytes(records), stream


def headers(path: str, hint: str) -> Iterator[tarfile.TarInfo]:
    with _pseudo_file(path, hint) as (records, _):
        return _headers(records)


def entries(path: str, hint: str, fds: Sequence[int] = ()) -> Iterator[Member]:
    with _pseudo_file(path, hint, fds) as (records, stream):
        for info in _headers(records):
            content = streams.chunks_of(stream, info.size)
            yield info, content
            for _ in content:
                pass
        if stream.read(1):
            raise SdockerError(f"{path} has more content than unsquashfs listed", hint)
