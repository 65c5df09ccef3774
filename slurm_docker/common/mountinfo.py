"""Parses /proc/PID/mountinfo."""

import os
import re
from typing import NamedTuple

from . import kernel


class Entry(NamedTuple):
    id: int
    device: str
    root: str
    point: str
    kind: str
    options: list[str]


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), path)


def parse(data: bytes) -> list[Entry]:
    entries = []
    for line in os.fsdecode(data).split("\n")[:-1]:
        front, back = (half.split(" ") for half in line.split(" - ", 1))
        entries.append(
            Entry(int(front[0]), front[2], _unescape(front[3]), _unescape(front[4]), back[0], back[2].split(","))
        )
    return entries


def read(pid: int | str = "self", kind: str = "", below: str = "") -> list[Entry]:
    """With `kind`, only file systems whose type starts so, and with `below`, only mounts below that plain path.

    A node may have thousands, so the others are not even parsed.
    """
    lines = kernel.read(f"/proc/{pid}/mountinfo").split(b"\n")[:-1]
    of_kind = f" - {kind}".encode()
    start = f"{below}/".encode()
    return parse(
        b"".join(line + b"\n" for line in lines if of_kind in line and line.split(b" ", 5)[4].startswith(start))
    )
