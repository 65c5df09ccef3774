"""Finds the squashfs in a file: all of it, a partition of Apptainer's SIF, or what follows a launch line."""

import os
import struct
import time
from typing import IO, NamedTuple

from ..common.errors import SdockerError
from ..common.units import architecture

LAUNCH_LINE = b"#!/usr/bin/env run-singularity\n"
MAGIC, VERSION, SQUASHFS_MAGIC = b"SIF_MAGIC\0", b"01\0", b"hsqs"
# The launch line, the magic, the version, the architecture, an ID, two times, the counts of free and of all
# descriptors, and the offset and size of their table and of the data.
HEADER = struct.Struct("<32s10s3s3s16s8q")
# The type, whether it is used, its ID, group and link, its data's offset, size and padded size, two times, two owners
# and a name. A partition's then has its file system, role and architecture.
DESCRIPTOR = struct.Struct("<i?3I7q128sii3s373x")
MAX_DESCRIPTORS = 4096
PARTITION, OCI_INDEX = 0x4004, 0x400A
SQUASHFS, ENCRYPTED = 1, (5, 6)
ROOT, DATA, OVERLAY = 2, 3, 4
FIRST_GROUP = 0xF0000001
# By their codes. The first runs anywhere.
ARCHITECTURES = ("", "386", "amd64", "arm", "arm64", "ppc64", "ppc64le", "mips", "mipsle", "mips64", "mips64le")
OTHER_ARCHITECTURES = ("s390x", "riscv64", "loong64")
CODES = {f"{code:02}\0".encode(): name for code, name in enumerate((*ARCHITECTURES, *OTHER_ARCHITECTURES))}
# What we write has the table, with room for signatures, and then the partition.
TABLE_OFFSET, DESCRIPTORS, DATA_OFFSET = 4096, 48, 32768
SUPERBLOCK_SIZE, EXT_MAGIC_OFFSET, EXT_MAGIC = 48, 1080, b"\x53\xef"
CHUNK = 2**20


class Extent(NamedTuple):
    offset: int
    size: int


class _Descriptor(NamedTuple):
    kind: int
    group: int
    extent: Extent
    file_system: int
    role: int
    architecture: bytes


def _cut_short(name: str, size: int) -> SdockerError:
    return SdockerError(f"the image {name} is cut short, at {size} bytes", "copy or make it again")


def _damaged(name: str, what: str) -> SdockerError:
    return SdockerError(f"the SIF file {name} is damaged: {what}", "copy or make it again")


def _descriptors(file: IO[bytes], start: bytes, name: str, size: int) -> list[_Descriptor]:
    if len(start) < HEADER.size:
        raise _cut_short(name, size)
    _, _, version, *_, count, offset, _, _, _ = HEADER.unpack_from(start)
    if version != VERSION:
        raise SdockerError(f"{name} is a SIF file of an unknown version", "build it again with Apptainer")
    if not 0 <= count <= MAX_DESCRIPTORS or offset < HEADER.size:
        raise _damaged(name, "its header has no valid table")
    if offset + count * DESCRIPTOR.size > size:
        raise _cut_short(name, size)
    file.seek(offset)
    found = []
    for kind, is_used, _, group, _, first, length, *rest in DESCRIPTOR.iter_unpack(file.read(count * DESCRIPTOR.size)):
        if not is_used:
            continue
        if min(first, length) < 0:
            raise _damaged(name, "one of its parts has no valid place")
        if first + length > size:
            raise _cut_short(name, size)
        found.append(_Descriptor(kind, group, Extent(first, length), *rest[-3:]))
    return found


def _check_runs_here(root: _Descriptor, partitions: list[_Descriptor], name: str) -> None:
    wanted = CODES.get(root.architecture, "an unknown architecture")
    if wanted not in ("", architecture()):
        hint = f"use one that was built for {architecture()}"
        raise SdockerError(f"the image {name} is for {wanted}, and this node is {architecture()}", hint)
    if any(each.role == OVERLAY and each.group == root.group for each in partitions):
        hint = "make one without: apptainer build --sandbox DIRECTORY FILE; to keep changes, use --keep"
        raise SdockerError(f"the image {name} has an embedded overlay, which sdocker can't read", hint)


def _partition(descriptors: list[_Descriptor], name: str, as_data: bool) -> Extent:
    partitions = [each for each in descriptors if each.kind == PARTITION]
    wanted = [each for role in ((DATA, ROOT) if as_data else (ROOT,)) for each in partitions if each.role == role]
    if not wanted and any(each.kind == OCI_INDEX for each in descriptors):
        hint = "run the image that it was made from, or build it again without --oci"
        raise SdockerError(f"the image {name} is an OCI-SIF file, which sdocker can't read", hint)
    if not wanted:
        raise SdockerError(f"the SIF file {name} has no root file system", "`apptainer sif list` shows what it has")
    if wanted[0].file_system in ENCRYPTED:
        raise SdockerError(f"the image {name} is encrypted, which sdocker can't read", "build it without --encrypt")
    if wanted[0].file_system != SQUASHFS:
        raise SdockerError(f"the file system in {name} is not squashfs", "convert it: apptainer build NEW.sif FILE")
    if wanted[0].role == ROOT:
        _check_runs_here(wanted[0], partitions, name)
    return wanted[0].extent


def locate(file: IO[bytes], name: str, as_data: bool = False) -> Extent | None:
    """Returns None for a file of some other kind, such as an archive, and refuses one that can't be mounted whole."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(len(LAUNCH_LINE) + EXT_MAGIC_OFFSET + len(EXT_MAGIC))
    offset = len(LAUNCH_LINE) if start.startswith(LAUNCH_LINE) else 0
    if start.startswith(SQUASHFS_MAGIC, offset):
        extent = Extent(offset, size - offset)
    elif start.startswith(MAGIC, 32):
        extent = _partition(_descriptors(file, start, name, size), name, as_data)
    elif start.startswith(EXT_MAGIC, offset + EXT_MAGIC_OFFSET) and not any(start[offset:512]):
        hint = "convert it: apptainer build NEW.sif FILE; to keep changes, use --keep"
        raise SdockerError(f"the image {name} is an ext3 file system, which sdocker can't read", hint)
    elif offset:
        raise _damaged(name, "no file system follows its first line")
    else:
        return None
    file.seek(extent.offset)
    superblock = file.read(SUPERBLOCK_SIZE)
    if not superblock.startswith(SQUASHFS_MAGIC):
        raise _damaged(name, "its partition has no squashfs")
    # Mounted, a file that is cut short would work until a program reached the missing part.
    if len(superblock) < SUPERBLOCK_SIZE or int.from_bytes(superblock[40:48], "little") > extent.size:
        raise _cut_short(name, size)
    return extent


def offset_in(path: str) -> int:
    """Returns where the file system starts, for a file that has been checked."""
    with open(path, "rb") as file:
        # A store's file that is damaged is reported by the program that reads it.
        extent = None if file.read(4) == SQUASHFS_MAGIC else locate(file, path)
    return extent.offset if extent else 0


def _header_and_table(size: int) -> bytes:
    code = next((code for code, name in CODES.items() if name == architecture()), b"00\0")
    now, table_size = int(time.time()), DESCRIPTORS * DESCRIPTOR.size
    data_start = TABLE_OFFSET + table_size
    padded = DATA_OFFSET + size - data_start
    places = (DESCRIPTORS - 1, DESCRIPTORS, TABLE_OFFSET, table_size, data_start, padded)
    header = HEADER.pack(LAUNCH_LINE, MAGIC, VERSION, code, os.urandom(16), now, now, *places)
    place = (DATA_OFFSET, size, padded)
    root = DESCRIPTOR.pack(PARTITION, True, 1, FIRST_GROUP, 0, *place, now, now, 0, 0, b"", SQUASHFS, ROOT, code)
    return (header.ljust(TABLE_OFFSET, b"\0") + root).ljust(DATA_OFFSET, b"\0")


def wrap(path: str) -> None:
    """Turns a squashfs file into a SIF file. It is moved within itself, so that it needs no room for a copy."""
    with open(path, "r+b") as file:
        size = file.seek(0, os.SEEK_END)
        for offset in reversed(range(0, size, CHUNK)):
            file.seek(offset)
            chunk = file.read(min(CHUNK, size - offset))
            file.seek(offset + DATA_OFFSET)
            file.write(chunk)
        file.seek(0)
        file.write(_header_and_table(size))
