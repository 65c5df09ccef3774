"""Reads Slurm's configuration files on this node."""

import contextlib
import functools
import itertools
import os
import re

from ..common import kernel
from . import slurmd

# slurmd makes the first only where it gets its files from the controller, and then ignores the others.
CONFIGLESS = "/run/slurm/conf"
DIRECTORIES = (CONFIGLESS, "/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc")
Line = list[tuple[str, str]]


def directory() -> str | None:
    if (named := os.environ.get("SLURM_CONF")) and os.path.isfile(named):
        return os.path.dirname(named)
    # The later ones cost more to find.
    for places in (lambda: DIRECTORIES, slurmd.directories, _beside_commands):
        for path in places():
            if os.path.isfile(f"{path}/slurm.conf"):
                return path
    return None


def is_copy(path: str) -> bool:
    """Whether slurmd fills this directory from the controller's."""
    return path == CONFIGLESS or os.path.basename(path) == "conf-cache"


def _beside_commands() -> list[str]:
    """Returns the directories in which a Slurm that was built with --prefix may have its files."""
    tops = (os.path.dirname(path) for path in os.get_exec_path() if os.path.exists(f"{path}/sinfo"))
    return [f"{top}/etc" for top in tops]


def environment() -> dict[str, str]:
    """Returns an environment for Slurm's commands, which need not be on a daemon's PATH."""
    env = {**os.environ, "PATH": ":".join([*os.get_exec_path(), *slurmd.programs(), "/usr/bin", "/usr/sbin"])}
    found = directory()
    return {"SLURM_CONF": f"{found}/slurm.conf"} | env if found else env


@functools.lru_cache(maxsize=32)
def parse(text: str) -> list[Line]:
    """Returns each line's (lower-case key, value) pairs. An include is the pair ("include", path)."""
    lines = []
    for line in re.sub(r"\\[ \t\r]*\n", "", re.sub(r"(?<!\\)#.*", "", text)).splitlines():
        include = re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE)
        pairs = [("include", include[1])] if include else re.findall(r'(\w+)\s*=\s*("[^"]*"|\S*)', line)
        if pairs:
            lines.append([(key.lower(), value.strip('"')) for key, value in pairs])
    return lines


def read(name: str, top: str | None = None, depth: int = 0) -> list[Line]:
    """Returns the lines of a file and of those that it includes, or none if it can't be read."""
    top = top or directory()
    if top is None or depth > 8:
        return []
    try:
        lines = parse(kernel.read(os.path.join(top, name)).decode(errors="replace"))
    except OSError:
        return []
    result = []
    for line in lines:
        if line[0][0] == "include":
            import glob

            for path in sorted(glob.glob(os.path.join(top, line[0][1]))):
                result += read(path, top, depth + 1)
        else:
            result.append(line)
    return result


def values(name: str, key: str) -> list[str]:
    return [value for line in read(name) for found, value in line if found == key.lower()]


def value(name: str, key: str) -> str:
    """Returns the last one that the file gives the key, or ""."""
    found = values(name, key)
    return found[-1] if found else ""


def is_on(name: str, key: str) -> bool:
    return value(name, key).lower() in ("yes", "true", "1", "up")


def _patterns(hostlist: str) -> list[list[str]]:
    """Splits `a[1-2]b,c` into [["a", "1-2", "b"], ["c"]]: in each, text and ranges alternate."""
    return [re.split(r"\[([^\]]*)\]", each) for each in re.findall(r"(?:[^,\[\]]|\[[^\]]*\])+", hostlist)]


def expand(hostlist: str) -> list[str]:
    """Returns the names in a list such as `a[1-2],b`. Slurm writes lists of device files the same way."""
    names = []
    for parts in _patterns(hostlist):
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += ["".join(choice) for choice in itertools.islice(itertools.product(*choices), 1_000_000)]
    return names


def includes(hostlist: str, name: str) -> bool:
    """Whether the list has this name. It is not expanded, as it may have a million."""
    return any(_fits(parts, name) for parts in _patterns(hostlist) if len(parts) <= 9)


def _fits(parts: list[str], name: str) -> bool:
    """`parts` alternates text and ranges."""
    if len(parts) == 1 or not name.startswith(parts[0]):
        return [name] == parts
    rest = name[len(parts[0]) :]
    sizes = (size for size in range(1, min(len(rest), 6) + 1) if rest[:size].isdecimal())
    return any(_is_among(rest[:size], parts[1]) and _fits(parts[2:], rest[size:]) for size in sizes)


def _is_among(digits: str, ranges: str) -> bool:
    return any(
        int(first) <= int(digits) <= int(last or first) and str(int(digits)).zfill(len(first)) == digits
        for first, last in re.findall(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", ranges)
    )


def _numbers(ranges: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    ]


def node_name() -> str:
    """Returns this node's name in Slurm, which need not be its hostname."""
    host = os.uname().nodename
    short = host.partition(".")[0]
    for line in map(dict, read("slurm.conf")):
        if "nodename" in line and "nodehostname" in line:
            for name, hostname in zip(expand(line["nodename"]), expand(line["nodehostname"]), strict=False):
                if hostname in (host, short):
                    return name
    return short


def release() -> str | None:
    """Returns Slurm's release, such as "24.11". srun is not asked, as it won't start beside another's plugin."""
    import shutil
    import subprocess

    env = environment()
    for name in ("sinfo", "slurmd"):
        if program := shutil.which(name, path=env["PATH"]):
            # Without its files, a command asks the controller for them.
            with contextlib.suppress(subprocess.TimeoutExpired):
                done = subprocess.run([program, "-V"], capture_output=True, text=True, env=env, timeout=5, check=False)
                if match := re.search(r"\d+\.\d+", done.stdout):
                    return match[0]
    return None
