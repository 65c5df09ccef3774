"""The free space on Docker's disk, and the floor that the site keeps."""

import os

from ..common.errors import SdockerError
from ..common.units import parse_size, show_size
from ..runtime.api import Engine
from ..wire.config import Config


def tightest(engine: Engine, *others: str) -> tuple[float, str]:
    """The free bytes and the path of the fullest place in which Docker keeps things."""
    found = []
    for directory in (*engine.directories(), *filter(None, others)):
        try:
            disk = os.statvfs(directory)
            found.append((float(disk.f_bavail * disk.f_frsize), directory))
        except OSError:
            found.append((float("inf"), directory))
    return min(found, key=lambda each: each[0])


def free_bytes(engine: Engine) -> float:
    return tightest(engine)[0]


def require_space(engine: Engine, config: Config, pulling: bool = True, coming: int = 0) -> None:
    """Images and writable layers escape disk quotas. Pulls stop first, so that images already here still run."""
    floor = parse_size(config.images.min_free_space, "images.min_free_space") // (1 if pulling else 2)
    free, directory = tightest(engine, "" if pulling else config.images.work_directory)
    if free - coming < floor:
        where = f"{directory} on {os.uname().nodename}"
        needed = f", and {show_size(coming)} more are needed" * bool(coming)
        raise SdockerError(
            f"{where} has {show_size(free)} free{needed}; the site keeps {show_size(floor)}",
            "use a smaller image or another node, and tell the admins",
        )
