"""What the policy and the node's Docker say about stores and registries."""

import contextlib
import ipaddress
import json
import re
from collections.abc import Mapping
from typing import Any

from ..common.units import parse_size
from ..plan import references
from ..wire.config import Config
from ..wire.store import Places

DOCKERS_FILE = "/etc/docker/daemon.json"


def _named(info: Mapping[str, Any]) -> dict[str, Any]:
    return dict((info.get("RegistryConfig") or {}).get("IndexConfigs") or {})


def of_node(config: Config, info: Mapping[str, Any] | None = None, cache: str = "") -> Places:
    """`info` is Docker's. Without it, as on a login node, Docker's file is read if there is one."""
    mirrors, insecure = [], []
    if info is None:
        with contextlib.suppress(OSError, ValueError, AttributeError), open(DOCKERS_FILE, "rb") as file:
            settings = json.load(file)
            mirrors, insecure = settings.get("registry-mirrors", []), settings.get("insecure-registries", [])
    else:
        registries = info.get("RegistryConfig") or {}
        mirrors = registries.get("Mirrors") or []
        insecure = [name for name, each in _named(info).items() if not each.get("Secure")]
        insecure += registries.get("InsecureRegistryCIDRs") or []
    return Places(
        template=config.stores.user,
        site_stores=config.stores.site,
        cache=cache,
        cache_size=parse_size(config.stores.cache_per_user, "stores.cache_per_user"),
        max_size=parse_size(config.stores.max_image_size, "stores.max_image_size"),
        max_files=config.stores.max_image_files,
        stall_seconds=config.images.pull_stall_seconds,
        mirrors=tuple(mirrors),
        insecure=tuple(re.sub(r"^https?://", "", each) for each in insecure),
    )


def is_shared(registry: str, config: Config, info: Mapping[str, Any]) -> bool:
    """Whether root's Docker may pull from it, for everyone. On a loopback address any user could be the registry."""
    host = references.host_of(registry).lower()
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified:
            return False
    configured = {*_named(info)} - {references.HUB} if config.registries.shared else set()
    shared = {*map(references.canonical_registry, {*config.registries.shared, *configured})}
    return host.rpartition(".")[2] != "localhost" and references.canonical_registry(registry) in shared
