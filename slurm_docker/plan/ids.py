"""Ranges of subordinate ids, and the user namespaces that are made of them."""

import re
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from ..wire.config import Ranges
from ..wire.values import Identity, IdMaps

# Each takes up to two lines of a map, which must fit into a page.
MAX_GROUPS = 64
MAX_MAP_BYTES, MAX_MAP_LINES = 4000, 340
# From here on, distributions and systemd have fixed ids such as nobody's. `useradd` counts upwards from 1000.
RESERVED_IDS = 60000
Lines = tuple[tuple[int, int, int], ...]


class IdRange(NamedTuple):
    uids: range
    gids: range


def parse(text: str) -> Iterator[tuple[str, range]]:
    """Yields each line of /etc/subuid or /etc/subgid as the owner's name or uid, and the ids."""
    for owner, start, count in re.findall(r"(?m)^([^:#\s]+):([0-9]{1,10}):([0-9]{1,10})[ \t\r]*$", text):
        if int(start) and int(count) and int(start) + int(count) < 2**32:
            yield owner, range(int(start), int(start) + int(count))


def overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def block(uid: int, ranges: Ranges) -> range:
    """Returns a user's block of the pool, which is empty if there is none.

    It follows from the uid, so all nodes agree.
    """
    start = (uid - ranges.pool_first_uid) * ranges.pool_block
    return ranges.pool[start : start + ranges.pool_block] if start >= 0 else range(0)


def owner_of_block(uid: int, ranges: Ranges) -> int | None:
    return ranges.pool_first_uid + (uid - ranges.pool_start) // ranges.pool_block if uid in ranges.pool else None


def _lines(inside: int, own: int, others: range) -> Lines:
    """Returns the lines of one map.

    As in rootless Docker, id N is the range's Nth. Root takes the place of the id that is the caller.
    """
    if not others:
        return ((inside, own, 1),)
    if inside == 0:
        return (0, own, 1), (1, others.start, len(others))
    place = min(inside, len(others))
    lines = [
        (0, others[place - 1], 1),
        (1, others.start, place - 1),
        (inside, own, 1),
        (place + 1, others.start + place, len(others) - place),
    ]
    return tuple(line for line in lines if line[2])


def maps(uid: int, gid: int, caller: Identity, others: IdRange | None = None) -> IdMaps:
    """Returns the maps of a namespace in which `uid` and `gid` are the caller's."""
    uids, gids = others or (range(0), range(0))
    return IdMaps(_lines(uid, caller.uid, uids), _lines(gid, caller.gid, gids))


def _with_own(lines: Sequence[tuple[int, int, int]], own: int) -> tuple[tuple[int, int, int], ...]:
    *others, (first, outside, count) = lines
    if own < first + count or not others or count == 1:
        return tuple(lines)
    return (*others, (first, outside, count - 1), (own, outside + count - 1, 1))


def with_own_numbers(maps: IdMaps, caller: Identity) -> IdMaps:
    """Gives the range's last ids the caller's own numbers, where those are beyond the range.

    `docker cp` keeps the numbers of a file's owners, and fails if the namespace lacks them.
    """
    return IdMaps(_with_own(maps.users, caller.uid), _with_own(maps.groups, caller.gid))


def _with_strays(lines: Lines, used: Set[int], own: int) -> Lines | None:
    strays = sorted(each for each in used if not any(first <= each < first + count for first, _, count in lines))
    if not strays:
        return lines
    if strays[-1] >= 2**32 - 1:
        return None
    outside_of = {first + step: outside + step for first, outside, count in lines for step in range(count)}
    highest = (each for each in range(RESERVED_IDS - 1, 0, -1) if outside_of.get(each, own) != own)
    unused = [each for each in highest if each not in used][: len(strays)]
    if len(unused) < len(strays):
        return None
    for stray, giver in zip(strays, reversed(unused), strict=True):
        outside_of[stray] = outside_of.pop(giver)
    joined: list[list[int]] = []
    for inside, outside in sorted(outside_of.items()):
        if joined and inside - joined[-1][0] == outside - joined[-1][1] == joined[-1][2]:
            joined[-1][2] += 1
        else:
            joined.append([inside, outside, 1])
    size = sum(len(str(number)) + 1 for line in joined for number in line)
    if len(joined) > MAX_MAP_LINES or size > MAX_MAP_BYTES:
        return None
    return tuple((first, outside, count) for first, outside, count in joined)


def with_strays(maps: IdMaps, uids: Set[int], gids: Set[int], caller: Identity) -> IdMaps | None:
    """Returns maps that have all of these ids, which an image uses, or None if the kernel would take no such maps.

    An id beyond the range takes the place of one that the image does not use.
    """
    users = _with_strays(maps.users, uids, caller.uid)
    groups = _with_strays(maps.groups, gids, caller.gid)
    return IdMaps(users, groups) if users and groups else None


def with_groups(maps: IdMaps, gids: Sequence[int]) -> IdMaps:
    """Adds the caller's other groups under their own numbers, so that a container can be put into them."""
    lines = [*maps.groups]
    for gid in gids[:MAX_GROUPS]:
        if gid and not any(outside <= gid < outside + count for _, outside, count in lines):
            before = [(first, outside, min(count, gid - first)) for first, outside, count in lines]
            after = [
                (max(first, gid + 1), outside + max(0, gid + 1 - first), min(count, first + count - gid - 1))
                for first, outside, count in lines
            ]
            lines = [(gid, gid, 1), *(line for line in before + after if line[2] > 0)]
    return IdMaps(maps.users, tuple(sorted(lines)))
