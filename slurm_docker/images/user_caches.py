"""The stores on the node's disk in which users keep what they have pulled for themselves.

A user's own sdocker keeps a cache within its limit. Root only measures a cache, and removes it as a whole.
"""

import contextlib
import glob
import logging
import os
import shutil
import subprocess
import time

from ..common.errors import SdockerError
from ..common.units import parse_size
from ..wire.config import Config

# The policy may name a directory that has other things in it.
PREFIX = "sdocker-cache-"
IDLE_SECONDS = 3600
log = logging.getLogger(__name__)


def _check(top: str) -> None:
    if (status := os.stat(top)).st_uid != 0 or status.st_mode & 0o022:
        raise PermissionError(0, "only root may own or write its directory")


def provide(config: Config, uid: int) -> str:
    path = f"{config.stores.cache_directory}/{PREFIX}{uid}"
    try:
        os.makedirs(config.stores.cache_directory, 0o755, exist_ok=True)
        _check(config.stores.cache_directory)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        os.chown(path, uid, -1, follow_symlinks=False)
    except OSError as error:
        raise SdockerError(f"can't make {path}: {error.strerror}", "tell the admins") from None
    return path


def _size(path: str) -> int:
    done = subprocess.run(["du", "-sx", "--block-size=1", path], capture_output=True, check=False)
    return int(done.stdout.split()[0]) if done.stdout else 0


def _last_use(path: str) -> float:
    times = [0.0]
    for name in ("names", "partial"):
        with contextlib.suppress(OSError):
            times.append(os.lstat(f"{path}/{name}").st_mtime)
    return max(times)


def evict(config: Config) -> None:
    """A running container keeps the files that it has open."""
    top = config.stores.cache_directory
    wanted = parse_size(config.images.evict_below, "images.evict_below")
    # A fetch may be under way, after which its user's sdocker makes room.
    limit = 2 * parse_size(config.stores.cache_per_user, "stores.cache_per_user")
    for path in sorted(glob.glob(f"{glob.escape(top)}/{PREFIX}[0-9]*"), key=_last_use):
        _check(top)
        is_idle = 0 < _last_use(path) < time.time() - IDLE_SECONDS
        if (is_idle and shutil.disk_usage(top).free < wanted) or _size(path) > limit:
            subprocess.run(["rm", "-rf", "--one-file-system", "--", path], capture_output=True, check=False)
            log.info("evicted the cache %s", path)
