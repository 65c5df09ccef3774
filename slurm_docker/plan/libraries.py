"""Fits a driver's libraries into an image: the loader's cache, CUDA's compatibility libraries, and what is missing."""

import posixpath
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from .model import DRIVER_LIBRARIES, Driver

MAGIC = b"glibc-ld.so.cache1.1"
HEADER, ENTRY = struct.Struct("=20sII20x"), struct.Struct("=iIIIQ")
# What ldconfig calls a 64-bit library of glibc's on each processor.
FLAGS = {"x86_64": 0x303, "aarch64": 0xA03, "ppc64le": 0x503, "riscv64": 0x1003}
MAX_ENTRIES = 20000
# NVIDIA's GL and Vulkan drivers load these, and fail without a word if they can't.
NEEDED_FOR_GRAPHICS = {"libEGL.so.1": "libegl1", "libXext.so.6": "libxext6"}
# A library's flags, name and path.
Entry = tuple[int, str, str]


@dataclass(frozen=True)
class Libraries:
    """What an image has. `compatibility` holds the paths of CUDA's forward-compatibility libraries."""

    cached: Sequence[Entry] = ()
    compatibility: Sequence[str] = ()


def parse_cache(data: bytes) -> list[Entry]:
    """An older cache has this one behind a part of its own. Builds for special processors are left out."""
    data = data[data.find(MAGIC) :] if MAGIC in data else b""
    if len(data) < HEADER.size:
        return []

    def text(offset: int) -> str:
        return data[offset : offset + 512].partition(b"\0")[0].decode("latin-1")

    count = min(HEADER.unpack_from(data)[1], (len(data) - HEADER.size) // ENTRY.size, MAX_ENTRIES)
    rows = ENTRY.iter_unpack(data[HEADER.size : HEADER.size + count * ENTRY.size])
    # Entries can share their strings, so a small file could stand for much text.
    entries, room = [], 2 * len(data)
    for flags, name, path in ((flags, text(name), text(path)) for flags, name, path, _, special in rows if not special):
        if (room := room - len(name + path)) < 0:
            break
        if re.fullmatch(r"[ -~]+", name + path):
            entries.append((flags, name, path))
    return entries


def build_cache(entries: Sequence[Entry]) -> bytes:
    """The loader bisects, so the order is its own: descending, with digits as numbers. Of equals the first wins."""

    def order(entry: Entry) -> list[tuple[int, int]]:
        parts = re.findall(r"[0-9]+|.", entry[1], re.DOTALL)
        return [(1, int(part)) if part[0] in "0123456789" else (0, ord(part)) for part in parts]

    start = HEADER.size + len(entries) * ENTRY.size
    table, strings = bytearray(), bytearray()
    for flags, *texts in sorted(entries, key=order, reverse=True):
        name, path = (text.encode(errors="surrogateescape") + b"\0" for text in texts)
        table += ENTRY.pack(flags, start + len(strings), start + len(strings) + len(name), 0, 0)
        strings += name + path
    return HEADER.pack(MAGIC, len(entries), len(strings)) + table + strings


def _newer_compatibility(image: Libraries, version: str) -> list[str]:
    """As NVIDIA's toolkit decides: by the major version."""
    for path in image.compatibility:
        match = re.fullmatch(r"libcuda\.so\.([0-9]{1,9})\.[0-9.]+", posixpath.basename(path))
        if match and int(match[1]) > int(version.partition(".")[0]):
            return [each for each in image.compatibility if posixpath.dirname(each) == posixpath.dirname(path)]
    return []


def kept_files(driver: Driver, image: Libraries) -> tuple[tuple[str, str], ...]:
    """The host's libraries that newer ones replace stay out, as CUDA's images search their directory first."""
    stems = {posixpath.basename(path).partition(".so")[0] for path in _newer_compatibility(image, driver.version)}
    return tuple(pair for pair in driver.files if posixpath.basename(pair[1]).partition(".so")[0] not in stems)


def _added(driver: Driver, image: Libraries) -> list[str]:
    own = [target for _, target in kept_files(driver, image) if posixpath.dirname(target) == DRIVER_LIBRARIES]
    return [*_newer_compatibility(image, driver.version), *own]


def search_path(driver: Driver, image: Libraries) -> str:
    """For ld.so.conf.d."""
    return "".join(f"{place}\n" for place in dict.fromkeys(map(posixpath.dirname, _added(driver, image))))


def cache(driver: Driver, image: Libraries, machine: str) -> bytes:
    added = {posixpath.basename(path): path for path in _added(driver, image)}
    entries = [(FLAGS.get(machine, 3), name, path) for name, path in added.items()]
    return build_cache([*entries, *(entry for entry in image.cached if entry[1] not in added)])


def warnings(driver: Driver, image: Libraries, name: str) -> tuple[str, ...]:
    has = {entry[1] for entry in image.cached}
    missing = " and ".join(package for library, package in NEEDED_FOR_GRAPHICS.items() if library not in has)
    text = f"NVIDIA's OpenGL and Vulkan need {missing}, which {name} lacks; to draw, install that in the image"
    return (text,) if missing and driver.graphics and driver.route != "amd" else ()
