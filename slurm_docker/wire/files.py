"""The small files that sdocker stores. config.py has the policy.

A reader passes over keys that it doesn't know, so a new key with a default needs no new version.
"""

import json
from typing import Any, TypeVar

from ..common.errors import SdockerError
from ..common.frozen import dataclass
from ..common.units import parse_ranges
from . import schema

T = TypeVar("T")


class Unreadable(SdockerError):
    """A stored file is damaged, or has a version that this release doesn't know."""


def parse(data: bytes) -> dict[str, Any]:
    try:
        table = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not JSON: {error}") from None
    if not isinstance(table, dict):
        raise Unreadable("it is not a JSON object")
    return table


def load(kind: type[T], table: dict[str, Any]) -> T:
    if table.get("version") != vars(kind)["version"]:
        raise Unreadable(f"its version, {repr(table.get('version'))[:20]}, is unknown to this release")
    try:
        return schema.load(kind, table)
    except SdockerError as error:
        raise Unreadable(error.message) from None


def read(kind: type[T], data: bytes) -> T:
    return load(kind, parse(data))


@dataclass(frozen=True)
class ProbedImage:
    """What direct mode needs to know of an image's files."""

    passwd: str
    group: str
    # The loader's cache: each library's flags, name and path.
    libraries: tuple[tuple[int, str, str], ...]
    cuda_compatibility: tuple[str, ...]
    version: int = 2


@dataclass(frozen=True, kw_only=True)
class AuditLine:
    version: int = 1
    time: str
    user: str
    uid: int
    job: int
    step: str
    container: str
    image: str
    image_id: str
    gpus: tuple[str, ...]
    started: str
    result: str


@dataclass(frozen=True)
class Manifest:
    """installed.json: the checksum of each file that `admin install` wrote."""

    files: dict[str, str]
    version: int = 1


def job_gpus(prolog_record: str) -> tuple[int, ...]:
    """Reads the job's GPU indices. The prolog is a shell script, so its record is lines of KEY=VALUE."""
    table = {key: value for key, _, value in (line.partition("=") for line in prolog_record.splitlines())}
    try:
        if table.get("version") == "1":
            return parse_ranges(table["gpus"])
    except (KeyError, ValueError):
        pass
    raise Unreadable("the prolog's record is cut short, or has an unknown version")
