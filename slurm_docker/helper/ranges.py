"""Which subordinate ids the site has granted to whom: in /etc/subuid and /etc/subgid, or by the policy's pool."""

import functools
import os

from ..common.errors import SdockerError
from ..plan import ids
from ..plan.ids import IdRange
from ..wire.config import Ranges

USERS = "/etc/subuid"
GROUPS = "/etc/subgid"


@functools.lru_cache(maxsize=2)
def _parsed(path: str, _version: object) -> list[tuple[str, range]]:
    with open(path, errors="replace") as file:
        return [*ids.parse(file.read())]


def _entries(path: str) -> list[tuple[str, range]]:
    try:
        status = os.stat(path)
        return _parsed(path, (status.st_ino, status.st_ctime_ns))
    except FileNotFoundError:
        return []


def _first(path: str, uid: int, name: str) -> range:
    return next((found for owner, found in _entries(path) if owner in (name, str(uid))), range(0))


def check_apart(pool: range) -> None:
    for path in (USERS, GROUPS):
        for owner, found in _entries(path):
            if ids.overlap(found, pool):
                message = f"the pool of ids overlaps the range that {path} gives to {owner}"
                raise SdockerError(message, "an admin must move ranges.pool_start in the policy")


def of_user(uid: int, name: str, policy: Ranges) -> IdRange | None:
    listed = IdRange(_first(USERS, uid, name), _first(GROUPS, uid, name))
    if listed.uids and listed.gids:
        return listed
    block = ids.block(uid, policy)
    if not block:
        return None
    check_apart(block)
    return IdRange(block, block)


def holder(uid: int, policy: Ranges) -> int | str:
    """Returns the same for all uids of one range. It doesn't ask the name service, which may hang."""
    for owner, found in _entries(USERS):
        if uid in found:
            return owner
    return ids.owner_of_block(uid, policy) or uid
