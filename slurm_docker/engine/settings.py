"""What the engine is told: its networks, its registries and the job's GPUs."""

import ipaddress
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..common.errors import NeedsAdmin
from ..wire.operations import EngineGpus, EnginePlaces
from ..wire.store import Places

Network = ipaddress.IPv4Network
# The first that knows all of the settings here.
OLDEST_DOCKER = (25,)
NEWER_DOCKER = "install Docker 25 or later"
HOOK = "nvidia-container-runtime-hook"


class Networks(NamedTuple):
    """The one that leads out, Docker's default bridge, and the pool for all others."""

    outside: Network
    bridge: Network
    pool: Network

    @property
    def gateway(self) -> str:
        """The address that slirp4netns passes on to the node's localhost."""
        return str(self.outside[2])


def routed(table: str) -> list[Network]:
    """Returns the networks in the text of /proc/net/route, apart from the default route."""

    def address(text: str) -> str:
        return str(ipaddress.IPv4Address(int(text, 16).to_bytes(4, sys.byteorder)))

    rows = [line.split() for line in table.splitlines()[1:]]
    return [Network(f"{address(row[1])}/{address(row[7])}", strict=False) for row in rows if int(row[7], 16)]


def networks(subnet: str, taken: Sequence[Network]) -> Networks:
    free = (part for part in Network(subnet).subnets(new_prefix=18) if not any(map(part.overlaps, taken)))
    if (part := next(free, None)) is None:
        raise NeedsAdmin(f"this node has routes into all of {subnet}", "for an admin: set another engine.subnet")
    own, pool = part.subnets()
    outside, bridge = own.subnets()
    return Networks(next(outside.subnets(new_prefix=24)), bridge, pool)


def of_dockerd(engine: EnginePlaces, places: Places, chosen: Networks, gpus: EngineGpus) -> dict[str, Any]:
    return {
        "data-root": f"{engine.data}/docker",
        # With systemd's driver, it would ask the user's session for cgroups. With this one it makes none.
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        # Only with containerd's store can BuildKit write its cache to a directory.
        "features": {"cdi": True, "containerd-snapshotter": True},
        "cdi-spec-dirs": [f"{engine.runtime}/cdi"],
        "bip": f"{chosen.bridge[1]}/{chosen.bridge.prefixlen}",
        "default-address-pools": [{"base": str(chosen.pool), "size": 25}],
        "host-gateway-ip": chosen.gateway,
        # As large as the node's own. What is written there counts against the job's memory.
        "default-shm-size": str(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2),
        "registry-mirrors": places.mirrors,
        "insecure-registries": places.insecure,
        "log-opts": {"max-size": "100m"},
        "runtimes": {name: {"path": f"{engine.data}/bin/{name}-runtime"} for name in ("nvidia", "swarm")},
        "default-runtime": "swarm" if gpus.gpus else "runc",
        "node-generic-resources": [f"GPU={gpu.uuid}" for gpu in gpus.gpus],
    }


def cdi_spec(engine: EnginePlaces, gpus: EngineGpus) -> dict[str, Any]:
    """Returns a CDI spec that brings each GPU's own files, and has our hook bring all else."""
    devices = [
        {
            "name": name,
            "containerEdits": {"deviceNodes": [{"path": path} for gpu in named for path in (*gpu.files, *gpu.drm)]},
        }
        for name, named in (
            *((name, [gpu]) for index, gpu in enumerate(gpus.gpus) for name in (str(index), gpu.uuid)),
            ("all", gpus.gpus),
        )
    ]
    hook = {"hookName": "createRuntime", "path": f"{engine.data}/bin/{HOOK}", "args": [HOOK, "driver"]}
    return {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": {"hooks": [hook]}}
