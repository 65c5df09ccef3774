"""An image as archives and registries have it: a config, and layers that are tar archives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..wire.store import Blob


@dataclass(frozen=True)
class Layer:
    # Gives the uncompressed tar, each time from its start.
    read: Callable[[], Iterator[bytes]]
    size: int | None = None
    blob: Blob | None = None
    # In an archive that has it compressed.
    compressed_size: int = 0

    def given_size(self) -> int:
        """Its size where it comes from, compressed or not."""
        return self.blob.size if self.blob else self.size or self.compressed_size


@dataclass(frozen=True)
class Packed:
    config: bytes
    layers: Sequence[Layer]
    names: Sequence[str] = ()
