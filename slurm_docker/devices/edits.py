"""Turns a CDI spec's mounts, variables and hooks into what sdocker does in their place."""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..common import caching
from ..common.units import clean_path
from ..plan.model import Edits
from ..plan.mounts import is_reserved
from ..wire.values import Mount

# The subcommands of NVIDIA's hook whose work sdocker does itself, or that a container without capabilities needs not.
KNOWN_HOOKS = (
    "create-symlinks",
    "update-ldcache",
    "enable-cuda-compat",
    "update-application-profile",
    "disable-device-node-modification",
    "chmod",
)


def _start(path: str, size: int) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(size)
    return b""


@caching.for_seconds(2)
def _listing(directory: str) -> list[str]:
    """A driver has some fifty libraries, among thousands."""
    with contextlib.suppress(OSError):
        return os.listdir(directory)
    return []


@functools.lru_cache(maxsize=1024)
def _library_names(path: str) -> tuple[str, ...]:
    """Returns a 64-bit library's own name and those that lead to it here, as ldconfig would make them inside."""
    directory, name = posixpath.split(path)
    if not re.fullmatch(r"lib.+\.so[.0-9]*", name) or _start(path, 5) != b"\x7fELF\x02":
        return ()
    start = f"{name.partition('.so')[0]}.so."
    similar = [f"{directory}/{each}" for each in _listing(directory) if each.startswith(start)]
    return name, *sorted(
        posixpath.basename(each)
        for each in similar
        if each != path and os.path.realpath(each) == os.path.realpath(path)
    )


def real_programs(program: str) -> list[str]:
    """Returns the programs that a script of the same name calls, as nvidia-smi does on some machines."""
    name = posixpath.basename(program)
    script = _start(program, 4096)
    named = re.findall(rf"/[\w./+-]*/{re.escape(name)}\b", os.fsdecode(script)) if script.startswith(b"#!") else []
    return [path for path in dict.fromkeys(map(clean_path, named)) if _start(path, 4) == b"\x7fELF"]


def _mount(entry: Any) -> Mount:
    target = clean_path(entry["containerPath"])
    options = entry.get("options") or []
    if is_reserved(target) or not (entry.get("type") == "tmpfs" or entry["hostPath"].startswith("/")):
        raise ValueError(f"{entry['hostPath']} can't be mounted at {target}")
    if entry.get("type") == "tmpfs":
        return Mount("tmpfs", target, origin="site")
    return Mount("bind", target, entry["hostPath"], "ro" in options, "noexec" in options, origin="site")


def _hook_name(hook: Any) -> str:
    return next((word for word in hook.get("args") or [] if word in KNOWN_HOOKS), str(hook["path"]))


def _links(hook: Any) -> Iterator[tuple[str, str]]:
    for word in hook["args"] if _hook_name(hook) == "create-symlinks" else ():
        text, _, path = word.removeprefix("--link=").partition("::")
        if path:
            yield clean_path(path), text


def _libraries(mounts: Sequence[Mount], links: dict[str, str]) -> list[str]:
    """Adds the links that a spec leaves to ldconfig."""
    found = []
    for mount in mounts:
        directory, name = posixpath.split(mount.target)
        if names := _library_names(mount.source):
            found.append(mount.target)
            links |= {path: name for each in names[1:] if (path := f"{directory}/{each}") not in links}
    # A link can lead to a library through another link.
    for _ in range(2):
        known = {*found}
        found += [path for path, text in links.items() if posixpath.join(posixpath.dirname(path), text) in known]
    return [*dict.fromkeys(found)]


def of_spec(parts: Sequence[Any]) -> Edits:
    """`parts` are the containerEdits of a kind and of its devices. Raises ValueError for what can't be done."""
    mounts = [*{mount.target: mount for part in parts for mount in map(_mount, part.get("mounts") or [])}.values()]
    hooks = [hook for part in parts for hook in part.get("hooks") or []]
    links = dict(link for hook in hooks for link in _links(hook))
    libraries = _libraries(mounts, links)
    env = dict(entry.split("=", 1) for part in parts for entry in part.get("env") or [])
    return Edits(
        mounts=tuple(mounts),
        links=tuple((path, text) for path, text in links.items() if all(mount.target != path for mount in mounts)),
        env=tuple(env.items()),
        hooks=tuple(dict.fromkeys(map(_hook_name, hooks))),
        libraries=tuple(libraries),
    )
