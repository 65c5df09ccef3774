"""Where this node's Slurm is installed, as its running slurmd shows to root."""

import contextlib
import os
import re
import stat
from typing import NamedTuple

from ..common import caching


class Installation(NamedTuple):
    prefix: str
    # The slurm.conf that it was told to read, if any.
    file: str


def _of_process(path: str) -> Installation | None:
    # Not by its name, which a user can give to a setuid program.
    program = os.readlink(f"{path}/exe").removesuffix(" (deleted)")
    if not re.search(r"/slurmd(-wlm)?$", program) or not os.path.samefile(f"{path}/ns/mnt", "/proc/self/ns/mnt"):
        return None
    with open(f"{path}/status") as status, open(f"{path}/cmdline", "rb") as words, open(f"{path}/environ", "rb") as env:
        if "\nUid:\t0\t0\t0\t0\n" not in status.read():
            return None
        named = re.search(rb"\0-[A-Za-z]*?f\0?(/[^\0]+)", words.read())
        named = named or re.search(rb"(?:^|\0)SLURM_CONF=(/[^\0]+)", env.read())
    # A user's own slurmd could have executed a setuid program meanwhile, or be a hard link to one.
    if (
        os.readlink(f"{path}/exe").removesuffix(" (deleted)") != program
        or os.stat(f"{path}/exe").st_mode & stat.S_ISUID
    ):
        return None
    return Installation(os.path.dirname(os.path.dirname(program)), os.fsdecode(named[1]) if named else "")


@caching.for_seconds(2)
def _running() -> list[Installation]:
    for pid in filter(str.isdecimal, os.listdir("/proc") if os.getuid() == 0 else ()):
        with contextlib.suppress(OSError, UnicodeError):
            if found := _of_process(f"/proc/{pid}"):
                return [found]
    return []


def directories() -> list[str]:
    """Returns the directories in which the running slurmd may have its slurm.conf."""
    return [os.path.dirname(each.file) or f"{each.prefix}/etc" for each in _running()]


def programs() -> list[str]:
    return [f"{each.prefix}/{name}" for each in _running() for name in ("bin", "sbin")]
