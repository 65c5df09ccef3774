"""What the policy, the user's config and the node say about stores and registries."""

import contextlib
import json
import os
import re

from ..common.units import parse_size
from ..wire import user_config
from ..wire.config import Config
from ..wire.site import user_cache
from ..wire.store import Places

DOCKERS_FILE = "/etc/docker/daemon.json"


def _cache(config: Config) -> str:
    """Returns the user's cache on this node, if release 0.2 has left one."""
    path = user_cache(config, os.getuid())
    with contextlib.suppress(OSError):
        if os.lstat(path).st_uid == os.getuid():
            return path
    return ""


def of_node(config: Config) -> Places:
    """Mirrors and registries without TLS are taken from Docker's file, if the node has one."""
    mirrors, insecure = [], []
    with contextlib.suppress(OSError, ValueError, AttributeError), open(DOCKERS_FILE, "rb") as file:
        settings = json.load(file)
        mirrors, insecure = settings.get("registry-mirrors", []), settings.get("insecure-registries", [])
    return Places(
        template=user_config.read().stores.user or config.stores.user,
        site_stores=config.stores.site,
        cache=_cache(config),
        max_size=parse_size(config.stores.max_image_size, "stores.max_image_size"),
        max_files=config.stores.max_image_files,
        stall_seconds=config.images.pull_stall_seconds,
        mirrors=tuple(mirrors),
        insecure=tuple(re.sub(r"^https?://", "", each) for each in insecure),
    )
