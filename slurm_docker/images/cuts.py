"""Decides which of an image's layers share a file. Each file costs a process at a start, but only files are shared."""

from collections.abc import Sequence

from ..wire.store import MAX_FILES

# Less than this is cheaper to fetch twice than to mount apart. Debian's smallest base has 28 MiB.
WORTH_A_FILE = 16 * 2**20
# The rest is room for commits.
MAX_FETCHED_FILES = MAX_FILES - 2


def ends(sizes: Sequence[int]) -> set[int]:
    """Returns after how many layers each file ends. It starts at the bottom, so images on one base are cut alike."""
    file_sizes = {}
    size = 0
    for count, layer_size in enumerate(sizes[:-1], 1):
        size += layer_size
        if size >= WORTH_A_FILE:
            file_sizes[count] = size
            size = 0
    largest = sorted(file_sizes, key=lambda end: -file_sizes[end])
    return {*largest[: MAX_FETCHED_FILES - 1], len(sizes)}


def files_to_join(sizes: Sequence[int]) -> int:
    """How many of a stack's top files become one, when it has too many. Much larger ones are not written again."""
    count = len(sizes) - MAX_FILES + 1
    while count < len(sizes) - 1 and sizes[-count - 1] <= 2 * sum(sizes[-count:]):
        count += 1
    return count


def saves_to_join(sizes: Sequence[int]) -> int:
    """How many of the top files that a kept container has saved become one. Each that stays is far larger."""
    count = 1
    while count < len(sizes) and sizes[-count - 1] <= max(WORTH_A_FILE, 4 * sum(sizes[-count:])):
        count += 1
    return count
