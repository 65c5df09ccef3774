"""Chooses the node's program for mounting squashfs files, and its command line. The shim's `serve` runs that."""

import functools
import os
import struct
from collections.abc import Sequence
from pathlib import Path

from ..common import programs
from ..common.errors import SdockerError
from ..images.attributes import MOUNTING_USER

# Where the shim puts the file and the FUSE connection.
FILE = "/proc/self/fd/3"
CONNECTION = "/dev/fd/4"
# Unlike squashfuse_ll, `squashfuse` would have the kernel ask again after a second, and forget its inodes' numbers.
OLD_OPTIONS = "ro,noforget,entry_timeout=1e9,attr_timeout=1e9,negative_timeout=1e9"
# The start of the table of extended attributes, in the superblock.
ATTRIBUTE_TABLE = struct.Struct("<56xq")


def _is_old(squashfuse_ll: str) -> bool:
    """Before 0.2 it can't give files an owner, and with libfuse 2 it can't take a connection that is made for it.

    Reading the program is much quicker than asking it, and a job's first start waits for this.
    """
    content = Path(squashfuse_ll).read_bytes()
    return b"libfuse.so.2" in content or (b"offset=%" in content and b"uid=%" not in content)


@functools.cache
def program() -> str:
    """Returns squashfuse_ll, or else the slower `squashfuse`, which is all that Ubuntu 22.04's package has."""
    found = programs.find("squashfuse_ll")
    if found and not _is_old(found):
        return found
    return programs.require("squashfuse")


def is_old() -> bool:
    return os.path.basename(program()) == "squashfuse"


def _has_attributes(file: int, offset: int) -> bool:
    with open(f"/proc/self/fd/{file}", "rb") as opened:
        start = os.pread(opened.fileno(), ATTRIBUTE_TABLE.size, offset)
    return len(start) == ATTRIBUTE_TABLE.size and ATTRIBUTE_TABLE.unpack(start) != (-1,)


def shim_words(files: Sequence[int], offset: int, keeps_owners: bool, empty_directory: str) -> list[str]:
    """Returns the shim's arguments for serving any one of these files."""
    options = [] if keeps_owners else ["-o", f"uid={MOUNTING_USER},gid={MOUNTING_USER}"]
    if offset:
        options += ["-o", f"offset={offset}"]
    if not is_old():
        return ["serve", program(), "-f", *options, FILE, CONNECTION]
    # It calls `security.` attributes `trusted.`, and then an overlay can't change a file that has one.
    if any(_has_attributes(file, offset) for file in files):
        raise SdockerError("squashfuse before 0.2 misreads its extended attributes")
    return ["serve-at", empty_directory, program(), "-f", *options, "-o", OLD_OPTIONS, FILE, empty_directory]
