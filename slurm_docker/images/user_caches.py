"""The stores on the node's disk in which users keep what they have pulled for themselves.

A user's own sdocker keeps a cache within its limit. Root only measures a cache, and removes it as a whole.
"""

import contextlib
import logging
import os
import shutil
import subprocess

from ..common.errors import SdockerError
from ..common.units import parse_size
from ..wire.config import Config

log = logging.getLogger(__name__)


def provide(config: Config, uid: int) -> str:
    path = f"{config.stores.cache_directory}/{uid}"
    if os.path.lexists(path):
        return path
    try:
        os.makedirs(config.stores.cache_directory, 0o755, exist_ok=True)
        if (status := os.stat(config.stores.cache_directory)).st_uid != 0 or status.st_mode & 0o022:
            raise PermissionError(0, "only root may own or write its directory")
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        os.chown(path, uid, -1)
    except OSError as error:
        raise SdockerError(f"can't make {path}: {error.strerror}", "tell the admins") from None
    return path


def _size(path: str) -> int:
    done = subprocess.run(["du", "-sx", "--block-size=1", path], capture_output=True, check=False)
    return int(done.stdout.split()[0]) if done.stdout else 0


def _last_use(path: str) -> float:
    with contextlib.suppress(OSError):
        return os.lstat(f"{path}/names").st_mtime
    return 0


def evict(config: Config) -> None:
    """A running container keeps the files that it has open."""
    top = config.stores.cache_directory
    wanted = parse_size(config.images.evict_below, "images.evict_below")
    # A fetch may be under way, after which its user's sdocker makes room.
    limit = 2 * parse_size(config.stores.cache_per_user, "stores.cache_per_user")
    for path in sorted((f"{top}/{name}" for name in os.listdir(top)) if os.path.isdir(top) else (), key=_last_use):
        is_used = os.path.basename(path).isdecimal() and bool(os.listdir(path))
        if is_used and (shutil.disk_usage(top).free < wanted or _size(path) > limit):
            subprocess.run(["rm", "-rf", "--one-file-system", "--", path], capture_output=True, check=False)
            log.info("evicted the cache %s", path)
