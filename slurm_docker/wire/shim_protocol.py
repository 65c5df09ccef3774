"""The part of shim.h that Python speaks. A container outlives an upgrade, so messages are only ever added."""

import json
import os
import struct
from collections.abc import Mapping, Sequence

TASK, HELD, PROBE, CALL = 1, 2, 3, 4
EXEC_SOCKET, VARIABLES, PORT, MEMORY, ROOT, LINGER = 13, 14, 15, 16, 17, 19
IDENTITY, USERS, BECOME, WATCH = 21, 22, 23, 24
HAS_RANGE, OWN_MOUNTS, OWN_HOSTNAME = 1, 2, 4
MAIN, MEMBER, GUEST = 0, 1, 2
LIMITS = 16
WORD = struct.Struct("=ii")


def task(hard_limits: Sequence[int], role: int = MAIN) -> bytes:
    """Unlimited is -1, as in the `resource` module."""
    return WORD.pack(TASK, role) + struct.pack(f"={LIMITS}Q", *(limit % 2**64 for limit in hard_limits))


def with_ids(kind: int, uid: int, gid: int) -> bytes:
    return WORD.pack(kind, 0) + struct.pack("=II", uid, gid)


def groups(gids: Sequence[int]) -> bytes:
    return struct.pack(f"={len(gids)}I", *gids)


def spec(argv: Sequence[str], env: Mapping[str, str], directory: str, files: Mapping[str, str] | None = None) -> bytes:
    entries = [f"D{directory}", *(f"A{word}" for word in argv), *(f"E{name}={value}" for name, value in env.items())]
    entries += [f"F{text}" for file in (files or {}).items() for text in file]
    return b"".join(os.fsencode(entry) + b"\0" for entry in entries)


def parse_spec(data: bytes) -> tuple[list[str], dict[str, str], str]:
    entries = os.fsdecode(data).split("\0")
    argv, env, (directory,) = ([entry[1:] for entry in entries if entry.startswith(tag)] for tag in "AED")
    return argv, dict(entry.split("=", 1) for entry in env if "=" in entry), directory


def variables(env: Mapping[str, str]) -> bytes:
    """What `run` leaves in the container's memory for `exec`."""
    return json.dumps(env).encode() + b"\0"


def parse_variables(data: bytes) -> dict[str, str] | None:
    """None while they have not been written whole."""
    text, end, _ = data.partition(b"\0")
    return dict(json.loads(text)) if end else None


def as_file(data: bytes) -> int:
    """A spec can be larger than a message."""
    fd = os.memfd_create("sdocker-spec")
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    return fd
