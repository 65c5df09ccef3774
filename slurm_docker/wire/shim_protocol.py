"""The part of shim.h that Python speaks."""

import os
import socket
import struct
from collections.abc import Mapping, Sequence

TASK, HELD, PROBE, CALL, PORT, ROOT = range(1, 7)
LOG, SIGNAL, EXITED = 9, 12, 14
NAMESPACE, DISGUISE, GROUP, BECOME, PROCESSES, EXPENDABLE, PROGRAM, FILTER = range(16, 24)
CLIENT, RELEASED, NOTICE, RESIZE, SANDBOX = range(24, 29)
WITH_RANGE, WITH_SETUID = 1, 2
LIMITS = 16
WORD = struct.Struct("=ii")


def task(hard_limits: Sequence[int]) -> bytes:
    """Unlimited is -1, as in the `resource` module."""
    return WORD.pack(TASK, 0) + struct.pack(f"={LIMITS}Q", *(limit % 2**64 for limit in hard_limits))


def say(peer: socket.socket, kind: int, value: int = 0, fd: int | None = None, ids: Sequence[int] = ()) -> None:
    message = WORD.pack(kind, value) + struct.pack(f"={len(ids)}I", *ids)
    socket.send_fds(peer, [message], [] if fd is None else [fd], socket.MSG_NOSIGNAL)


def spec(
    argv: Sequence[str], env: Mapping[str, str], directory: str, files: Mapping[str, str] | None = None, status: int = 0
) -> bytes:
    """With a `status`, that is the one for a command that can't be started."""
    entries = [f"D{directory}", *(f"A{word}" for word in argv), *(f"E{name}={value}" for name, value in env.items())]
    entries += [f"F{text}" for file in (files or {}).items() for text in file]
    if status:
        entries.append(f"S{status}")
    return os.fsencode("\0".join(entries) + "\0")


def parse_spec(data: bytes) -> tuple[list[str], dict[str, str], str]:
    entries = os.fsdecode(data).split("\0")
    argv, env, (directory,) = ([entry[1:] for entry in entries if entry.startswith(tag)] for tag in "AED")
    return argv, dict(entry.split("=", 1) for entry in env if "=" in entry), directory


def as_file(data: bytes) -> int:
    """Returns the descriptor of a file with this data, since a spec can be larger than a message."""
    fd = os.memfd_create("sdocker-spec")
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    return fd
