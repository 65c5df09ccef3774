"""Sizes, times, number lists, signals and paths, as Docker and Slurm write them."""

import os
import posixpath
import re
import signal
import time
from collections.abc import Sequence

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


def parse_duration(text: str, what: str) -> int:
    """Returns the nanoseconds of a time such as 1m30s."""
    units = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
    part = r"([0-9]{1,6}(?:\.[0-9]{1,9})?)(ns|us|ms|s|m|h)"
    if not re.fullmatch(f"0|(?:{part}){{1,6}}", text):
        raise SdockerError(f"{what}: {text!r} is not a length of time", "write it as 500ms, 30s or 1m30s")
    return sum(round(float(number) * units[unit]) for number, unit in re.findall(part, text))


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
    return path in directories or path.startswith(tuple([directory.rstrip("/") + "/" for directory in directories]))


def aligned(rows: Sequence[Sequence[str]], gap: int, least_width: int = 0) -> str:
    """Returns the rows as lines, with at least `gap` spaces between columns."""
    widths = [max(least_width, *(len(cell) + gap for cell in column)) for column in zip(*rows, strict=False)]
    return "".join("".join(map(str.ljust, row[:-1], widths)) + f"{row[-1]}\n" for row in rows)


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


def check_platform(text: str) -> None:
    wanted = text.lower().removeprefix("linux").lstrip("/").partition("/")[0]
    if wanted not in ("", architecture(), os.uname().machine):
        raise SdockerError(f"--platform {text} is not this node's, linux/{architecture()}", "ask Slurm for such a node")


def since(then: float) -> str:
    """Says how long ago a time was, in Docker's words."""
    seconds = int(time.time() - then)
    hours = round(seconds / 3600)
    for limit, words in (
        (seconds < 1, "Less than a second"),
        (seconds == 1, "1 second"),
        (seconds < 60, f"{seconds} seconds"),
        (seconds < 120, "About a minute"),
        (seconds < 3600, f"{seconds // 60} minutes"),
        (hours == 1, "About an hour"),
        (hours < 48, f"{hours} hours"),
        (hours < 24 * 14, f"{hours // 24} days"),
        (hours < 24 * 60, f"{hours // 24 // 7} weeks"),
        (hours < 24 * 730, f"{hours // 24 // 30} months"),
    ):
        if limit:
            return words
    return f"{hours // 24 // 365} years"
