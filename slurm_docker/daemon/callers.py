"""Learns who is asking, and from which job, from the kernel alone. Every request passes `verify`."""

import os
from dataclasses import dataclass

from ..common import caching, names
from ..common.errors import SdockerError
from ..plan.container import Caller
from ..privileged.process import Process
from ..wire.values import Allocation, Identity


@dataclass(frozen=True)
class Peer:
    """A process that has passed the check."""

    process: Process
    uid: int
    gid: int
    groups: tuple[int, ...]


def verify(process: Process, uid: int, gid: int) -> Peer:
    """`uid` and `gid` are those that it connected with."""
    status = process.status()
    # A process can connect, and then execute a setuid program that has other groups and limits.
    if set(status["Uid"]) != {str(uid)} or set(status["Gid"]) != {str(gid)} or not process.has_nodes_ids():
        raise SdockerError(
            "this process has changed its identity", "run sdocker outside user namespaces and setuid programs"
        )
    return Peer(process, uid, gid, tuple(sorted(set(map(int, status["Groups"])))))


@caching.for_seconds(1)
def _named(uid: int, gid: int, groups: tuple[int, ...]) -> Identity:
    group_names = tuple((number, names.group(number)) for number in sorted({gid, *groups}))
    return Identity(uid, gid, groups, *names.user(uid), group_names)


def identity(peer: Peer) -> Identity:
    return _named(peer.uid, peer.gid, peer.groups)


def describe(peer: Peer, allocation: Allocation, user: Identity | None = None) -> Caller:
    limits = peer.process.hard_limits()
    isolated = tuple(kind for kind in ("pid", "ipc", "net") if not peer.process.shares_namespace(kind))
    # Again, since it could have executed a setuid program before those were read.
    verify(peer.process, peer.uid, peer.gid)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Caller(user or identity(peer), allocation, limits, memory, isolated)
