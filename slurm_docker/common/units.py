"""Sizes, number lists, signals and paths, as Docker and Slurm write them."""

import os
import posixpath
import re
import signal

from .errors import SdockerError


def parse_size(text: str, what: str) -> int:
    match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?(?:([kmgtp])i?)?b?", text.lower())
    if not match:
        raise SdockerError(f"{what}: {text!r} is not a size", "write it as 512m or 2g")
    number = float(match[1]) if "." in match[1] else int(match[1])
    size = int(number * 1024 ** " kmgtp".index(match[2] or " "))
    if size >= 2**63:
        raise SdockerError(f"{what}: {text!r} is too large", "write it as 512m or 2g")
    return size


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def parse_ranges(text: str) -> tuple[int, ...]:
    """`0,2-4` as numbers. Raises ValueError for anything else."""
    numbers: list[int] = []
    for part in filter(None, text.strip().split(",")):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]) or len(numbers) > 100_000:
            raise ValueError(f"{text!r} is not a list of numbers")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(numbers)


def clean_path(path: str) -> str:
    """An absolute path without `.`, `..` or doubled slashes."""
    return posixpath.normpath("/" + path.lstrip("/"))


def is_within(path: str, *directories: str) -> bool:
    """Compares whole components of clean paths: /data2 is not within /data."""
    return any(path == directory or path.startswith(directory.rstrip("/") + "/") for directory in directories)


def as_os_text(text: str) -> str:
    """Text from a UTF-8 file, in the form that becomes those same bytes again, whatever the task's locale."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def parse_signal(text: str, what: str) -> int:
    name = f"SIG{text.upper().removeprefix('SIG')}"
    if realtime := re.fullmatch(r"SIGRTMIN\+([0-9]{1,2})", name):
        text = str(signal.SIGRTMIN + int(realtime[1]))
    if re.fullmatch(r"[0-9]{1,2}", text) and 0 < int(text) < signal.NSIG:
        return int(text)
    if name not in signal.Signals.__members__:
        raise SdockerError(f"{what}: {text!r} is not a signal", "write TERM, SIGUSR1 or a number")
    return int(signal.Signals[name])


def architecture() -> str:
    """This machine's, by Docker's name."""
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine, os.uname().machine)
