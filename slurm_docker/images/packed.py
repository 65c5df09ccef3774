"""An image as archives and registries have it: a config, and layers that are tar archives."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..wire.store import Blob


@dataclass(frozen=True)
class Layer:
    # Gives the uncompressed tar, each time from its start. A chunk may be empty.
    read: Callable[[], Iterator[bytes]]
    size: int | None = None
    blob: Blob | None = None
    # In an archive that has it compressed.
    compressed_size: int = 0

    def given_size(self) -> int:
        """Returns its size where it comes from, compressed or not."""
        return self.blob.size if self.blob else self.size or self.compressed_size


def measured(read: Callable[[], Iterator[bytes]]) -> tuple[Layer, str]:
    """Returns a layer with its size, and its digest. Reading it once for those needs no scratch space."""
    digest = hashlib.sha256()
    size = 0
    for chunk in read():
        digest.update(chunk)
        size += len(chunk)
    return Layer(read, size), f"sha256:{digest.hexdigest()}"


@dataclass(frozen=True)
class Packed:
    config: bytes
    layers: Sequence[Layer]
    names: Sequence[str] = ()
