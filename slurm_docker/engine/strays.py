"""Lets the engine and its containers meet ids that its user namespace lacks. Root stands in for those.

A seccomp filter makes a `chown` to such an id succeed and do nothing. So dockerd can unpack an image that it has
pulled, and `tar` in a build can unpack an archive, whoever owned the files.
"""

import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# The kernel's name for each architecture, and its chown calls with the position of their uid. The gid follows that.
CALLS = {
    "x86_64": (0xC000003E, {92: 1, 93: 1, 94: 1, 260: 2}),
    "aarch64": (0xC00000B7, {55: 1, 54: 2}),
    "ppc64le": (0xC0000015, {181: 1, 95: 1, 16: 1, 289: 2}),
}
LOAD, JUMP, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x05, 0x15, 0x35, 0x06
ALLOW, SUCCEED = 0x7FFF0000, 0x00050000
# Offsets in the kernel's seccomp_data.
NUMBER, ARCHITECTURE, ARGUMENTS = 0, 4, 16
# To chown this means no change.
NO_ID = 2**32 - 1


def gaps(id_map: Iterable[str]) -> list[range]:
    """Returns the ids that the lines of a uid_map or gid_map leave out."""
    found = []
    start = 0
    for first, _, count in sorted([*map(int, line.split())] for line in id_map):
        found.append(range(start, first))
        start = first + count
    return [gap for gap in (*found, range(start, NO_ID)) if gap]


def _lacking(kind: str) -> list[range]:
    with open(f"/proc/self/{kind}_map") as file:
        return gaps(file)


def replace_in(user: dict[str, Any]) -> None:
    """Edits the user of a process in runc's configuration."""

    def known(number: int, kind: str) -> int:
        return 0 if any(number in gap for gap in _lacking(kind)) else number

    for kind in ("uid", "gid"):
        user[kind] = known(user.get(kind, 0), kind)
    user["additionalGids"] = [known(gid, "gid") for gid in user.get("additionalGids") or ()]


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


def _check(position: int, lacking: Sequence[range]) -> Iterator[bytes]:
    yield _instruction(LOAD, ARGUMENTS + 8 * position)
    for gap in lacking:
        yield _instruction(IF_AT_LEAST, gap.start, skip_if_false=2)
        yield _instruction(IF_AT_LEAST, gap.stop, skip_if_true=1)
        yield _instruction(RETURN, SUCCEED)


def _filter(machine: str, uids: Sequence[range], gids: Sequence[range]) -> Iterator[bytes]:
    architecture, calls = CALLS[machine]
    yield _instruction(LOAD, ARCHITECTURE)
    yield _instruction(IF_EQUAL, architecture, skip_if_true=1)
    yield _instruction(RETURN, ALLOW)
    yield _instruction(LOAD, NUMBER)
    for number, position in calls.items():
        checks = [*_check(position, uids), *_check(position + 1, gids), _instruction(RETURN, ALLOW)]
        yield _instruction(IF_EQUAL, number, skip_if_true=1)
        yield _instruction(JUMP, len(checks))
        yield from checks
    yield _instruction(RETURN, ALLOW)


def main() -> None:
    """Executes its arguments under the filter."""
    from ..common import syscalls

    if (machine := os.uname().machine) in CALLS:
        syscalls.add_filter(b"".join(_filter(machine, _lacking("uid"), _lacking("gid"))))
    os.execvp(sys.argv[1], sys.argv[1:])
