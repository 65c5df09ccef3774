"""Fits a driver's libraries into an image: the loader's cache, CUDA's compatibility libraries, and what is missing."""

import posixpath
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

from ..wire.values import Gpu

MAGIC = b"glibc-ld.so.cache1.1"
HEADER, ENTRY = struct.Struct("=20sII20x"), struct.Struct("=iIIIQ")
# What ldconfig calls a 64-bit library of glibc's on each processor.
FLAGS = {"x86_64": 0x303, "aarch64": 0xA03, "ppc64le": 0x503, "riscv64": 0x1003}
MAX_ENTRIES = 20000
# NVIDIA's GL and Vulkan drivers load these, and fail without a word if they can't.
NEEDED_FOR_GRAPHICS = {"libEGL.so.1": "libegl1", "libXext.so.6": "libxext6"}
# A library's flags, name and path.
Entry = tuple[int, str, str]


# Where CUDA's images have their forward-compatibility libraries. NGC's images keep theirs below it, in lib.real,
# and turn them on themselves once a test on the GPU has passed.
COMPATIBILITY = "/usr/local/cuda/compat"
# On these cards, those libraries fail every CUDA program with error 804.
CONSUMER_BRANDS = ("geforce", "geforcertx", "titan", "titanrtx")
COMPATIBILITY_NOTE = re.compile(rb'NVIDIA Corporation\0+\{.{0,4096}?"Driver" *: *\[([0-9, ]{0,4096})\]', re.DOTALL)


def parse_cache(data: bytes) -> list[Entry]:
    """Reads an ld.so.cache.

    An older cache has this one behind a part of its own. Builds for special processors are left out.
    """
    data = data[data.find(MAGIC) :] if MAGIC in data else b""
    if len(data) < HEADER.size:
        return []

    def text(offset: int) -> str:
        return data[offset : offset + 512].partition(b"\0")[0].decode("latin-1")

    count = min(HEADER.unpack_from(data)[1], (len(data) - HEADER.size) // ENTRY.size, MAX_ENTRIES)
    rows = ENTRY.iter_unpack(data[HEADER.size : HEADER.size + count * ENTRY.size])
    # Entries can share their strings, so a small file could stand for much text.
    entries = []
    room = 2 * len(data)
    for flags, name_offset, path_offset, _, is_special in rows:
        if is_special:
            continue
        name = text(name_offset)
        path = text(path_offset)
        room -= len(name + path)
        if room < 0:
            break
        if re.fullmatch(r"[ -~]+", name + path):
            entries.append((flags, name, path))
    return entries


def build_cache(entries: Sequence[Entry]) -> bytes:
    """Writes an ld.so.cache.

    The loader bisects, so the order is its own: descending, with digits as numbers. Of equals the first wins.
    """

    def order(entry: Entry) -> list[tuple[int, int]]:
        parts = re.findall(r"[0-9]+|.", entry[1], re.DOTALL)
        return [(1, int(part)) if part[0] in "0123456789" else (0, ord(part)) for part in parts]

    start = HEADER.size + len(entries) * ENTRY.size
    table = bytearray()
    strings = bytearray()
    for flags, *texts in sorted(entries, key=order, reverse=True):
        name, path = (text.encode(errors="surrogateescape") + b"\0" for text in texts)
        table += ENTRY.pack(flags, start + len(strings), start + len(strings) + len(name), 0, 0)
        strings += name + path
    return HEADER.pack(MAGIC, len(entries), len(strings)) + table + strings


def _numbers(version: str) -> list[int]:
    return [*map(int, re.findall(r"[0-9]{1,9}", version))]


def notes(file: IO[bytes]) -> Iterator[bytes]:
    """Yields the note sections of a 64-bit, little-endian ELF file."""
    note_type = 7
    header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        return
    start, count = struct.unpack_from("<Q12xH", header, 40)
    file.seek(min(start, 2**40))
    table = file.read(64 * min(count, 256))
    for kind, offset, size in struct.iter_unpack("<4xI16xQQ24x", table[: len(table) // 64 * 64]):
        if kind == note_type:
            file.seek(min(offset, 2**40))
            yield file.read(min(size, 65536))


def is_forward_compatible(gpus: Iterable[Gpu]) -> bool:
    return not any(gpu.brand in CONSUMER_BRANDS for gpu in gpus)


def compatibility(paths: Sequence[str], version: str, notes_of: Callable[[str], Iterable[bytes]]) -> list[str]:
    """Returns the image's forward-compatibility libraries if they replace the driver's, as NVIDIA's toolkit decides.

    A libcuda that lists the branches that it works with must list the driver's, and be newer. For one that doesn't, the
    branch has to be newer.
    """
    beside = [path for path in paths if posixpath.dirname(path) == COMPATIBILITY]
    cuda = [path for path in beside if re.fullmatch(r"libcuda\.so\.[0-9]+\.[0-9.]+", posixpath.basename(path))]
    if len(cuda) != 1:
        return []
    own = _numbers(cuda[0].rpartition(".so.")[2])
    host = _numbers(version)
    if listed := next(filter(None, map(COMPATIBILITY_NOTE.search, notes_of(cuda[0]))), None):
        is_used = own > host and host[0] in _numbers(listed[1].decode())
    else:
        is_used = own[0] > host[0]
    return beside if is_used else []


def replaced_by(newer: Sequence[str], paths: Iterable[str]) -> set[str]:
    """Returns the driver's libraries that must stay out, as CUDA's images search the driver's directory first."""
    stems = {posixpath.basename(path).partition(".so")[0] for path in newer}
    return {path for path in paths if posixpath.basename(path).partition(".so")[0] in stems}


def search_path(added: Sequence[str]) -> str:
    """Returns the text of a file in ld.so.conf.d that finds these libraries."""
    return "".join(f"{place}\n" for place in dict.fromkeys(map(posixpath.dirname, added)))


def cache(added: Sequence[str], cached: Sequence[Entry], machine: str) -> bytes:
    paths = {posixpath.basename(path): path for path in added}
    entries = [(FLAGS.get(machine, 3), name, path) for name, path in paths.items()]
    return build_cache([*entries, *(entry for entry in cached if entry[1] not in paths)])


def graphics_warnings(cached: Sequence[Entry], name: str) -> tuple[str, ...]:
    has = {entry[1] for entry in cached}
    missing = " and ".join(package for library, package in NEEDED_FOR_GRAPHICS.items() if library not in has)
    text = f"NVIDIA's OpenGL and Vulkan need {missing}, which {name} lacks; to draw, install that in the image"
    return (text,) if missing else ()
