"""Makes the user namespace that a job's containers share, with the ids that the site grants its user."""

import os
import subprocess
from collections.abc import Sequence

from .. import launcher
from ..common import kernel
from ..common.errors import NoNamespaces, SdockerError
from ..plan.ids import IdRange
from ..wire.config import Config
from ..wire.values import IdMaps
from . import ranges, users
from .callers import Account, Caller

# A map must fit into a page.
MAX_GROUPS = 150


def identity_maps(uid: int, gid: int, groups: Sequence[int], granted: IdRange | None) -> IdMaps:
    """Maps each id to itself. The user's own comes first, and the range last."""
    uids, gids = granted or (range(0), range(0))
    if uid in uids or gid in gids:
        raise SdockerError("your range of ids includes your own id", "an admin must mend /etc/subuid or /etc/subgid")
    others = [group for group in groups if group != gid and group not in gids][:MAX_GROUPS]
    user_lines = [(uid, uid, 1)]
    group_lines = [(group, group, 1) for group in (gid, *others)]
    if granted:
        user_lines.append((uids.start, uids.start, len(uids)))
        group_lines.append((gids.start, gids.start, len(gids)))
    return IdMaps(tuple(user_lines), tuple(group_lines))


def _write_maps(pid: int, maps: IdMaps) -> None:
    # Leaving a group can open a file that is closed to that group, so only a range from the site allows it.
    kernel.write(f"/proc/{pid}/setgroups", b"allow" if maps.has_range else b"deny")
    for name, lines in (("uid_map", maps.users), ("gid_map", maps.groups)):
        text = "".join(f"{inside} {outside} {count}\n" for inside, outside, count in lines)
        kernel.write(f"/proc/{pid}/{name}", text.encode())


def make(caller: Caller, account: Account, config: Config) -> tuple[int, IdMaps]:
    """Returns the namespace and its maps. If Slurm gave the job a user namespace, this process ends up in that one.

    The namespace is made by a program that runs as the user, so a node that allows users none gives them none.
    The user may trace that program, but gains nothing: whichever namespace it is then in gets only their own ids.
    Its pid can't be reused, as it is our child. Root never enters the new namespace.
    """
    # The name that stands in for an unknown user's could be somebody else's.
    name = account.name if account.home else ""
    maps = identity_maps(caller.uid, caller.gid, caller.groups, ranges.of_user(caller.uid, name, config.ranges))
    # A task can enter the new namespace only from its parent, and only from there can the maps be written.
    if caller.user_namespace is not None:
        users.enter(caller.user_namespace)
    with subprocess.Popen(
        [launcher.PROGRAM, "namespace"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={},
        user=caller.uid,
        group=caller.gid,
        extra_groups=caller.groups,
        start_new_session=True,
    ) as maker:
        assert maker.stdout
        if not maker.stdout.read(1):
            message = f"can't make a user namespace on {os.uname().nodename}, which allows users none"
            raise NoNamespaces(message, "`sdocker doctor` tells what to ask the admins for")
        _write_maps(maker.pid, maps)
        return os.open(f"/proc/{maker.pid}/ns/user", os.O_RDONLY), maps
