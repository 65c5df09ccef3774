"""A tree of files that someone else may be changing. Each call runs one worker of confined.py, so any thread may."""

import itertools
import json
import lzma
import stat
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..common import workers
from ..common.errors import SdockerError
from . import confined

Description = dict[str, Any]


def is_directory(described: Description) -> bool:
    return bool(described["mode"] & confined.KINDS[stat.S_IFDIR][1])


class Tree(NamedTuple):
    # Descriptors of its root, and of a user namespace whose root may read it.
    root: int
    users: int

    def describe(self, path: str) -> Description:
        described: Description = workers.result(confined.describe, path, fds=self)
        return described

    def pack(self, path: str, name: str, follows: bool = False) -> tuple[Description, Iterator[bytes]]:
        """Returns what `describe` does, and an archive in which the path has this name."""
        chunks = workers.output(confined.pack, path, follows, name, fds=self)
        line, _, rest = next(chunks).partition(b"\n")
        return json.loads(line), itertools.chain([rest], chunks)

    def pack_listed(self, names: Iterable[bytes], skips_missing: bool = False) -> Iterator[bytes]:
        given = (name + b"\0" for name in names)
        return workers.output(confined.pack_listed, skips_missing, given=given, fds=self)

    def unpack(self, directory: str, archive: Iterable[bytes], keeps_owners: bool, keeps_kinds: bool) -> None:
        try:
            workers.result(confined.unpack, directory, keeps_owners, keeps_kinds, given=archive, fds=self)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise SdockerError(f"the archive is damaged: {error}", "make it again with tar") from None
