"""Which subordinate ids the site has granted to whom: in /etc/subuid and /etc/subgid, or by the policy's pool."""

import contextlib
import functools
import os
import pwd

from ..common.errors import SdockerError
from ..plan import ids
from ..plan.ids import IdRange
from ..wire.config import Ranges
from ..wire.values import Identity

USERS, GROUPS = "/etc/subuid", "/etc/subgid"


@functools.lru_cache(maxsize=2)
def _parsed(path: str, _version: object) -> list[tuple[str, range]]:
    with open(path, errors="replace") as file:
        return [*ids.parse(file.read())]


def _entries(path: str) -> list[tuple[str, range]]:
    try:
        return _parsed(path, (os.stat(path).st_ino, os.stat(path).st_ctime_ns))
    except FileNotFoundError:
        return []


def _first(path: str, user: Identity) -> range:
    return next((found for owner, found in _entries(path) if owner in (user.name, str(user.uid))), range(0))


def check_apart(pool: range) -> None:
    for path in (USERS, GROUPS):
        for owner, found in _entries(path):
            if ids.overlap(found, pool):
                raise SdockerError(
                    f"the pool of ids overlaps the range that {path} gives to {owner}",
                    "an admin must move ranges.pool_start in the policy",
                )


def of_user(user: Identity, policy: Ranges) -> IdRange | None:
    listed = IdRange(_first(USERS, user), _first(GROUPS, user))
    if listed.uids and listed.gids:
        return listed
    block = ids.block(user.uid, policy)
    check_apart(block)
    return IdRange(block, block) if block else None


def owner(uid: int, policy: Ranges) -> int:
    """The user whose range has this uid, or else the uid itself."""
    for name, found in _entries(USERS):
        if uid in found:
            with contextlib.suppress(KeyError):
                return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
            # With nss_slurm its owner is unknown here, and the range counts as one user.
            return found.start
    return ids.owner_of_block(uid, policy) or uid
