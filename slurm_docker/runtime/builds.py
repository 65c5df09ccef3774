"""Docker's classic builder, which takes all that it needs in one request."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import docker

from ..wire.operations import BuildImage
from ..wire.values import Allocation
from .api import Engine, Watch


def context_names(directory: str, ignored: list[str]) -> list[str]:
    """The node adds a .dockerignore of its own."""
    return sorted(docker.utils.exclude_paths(directory, ignored, dockerfile=".dockerignore") - {".dockerignore"})


def build(
    engine: Engine, wanted: BuildImage, context: Iterable[bytes], dockerfile: str, allocation: Allocation, watch: Watch
) -> Iterator[dict[str, Any]]:
    """Yields Docker's events. `dockerfile` is its name in the context."""
    options = {
        "dockerfile": dockerfile,
        # The cache would hand one user what another's RUN had fetched.
        "nocache": 1,
        "forcerm": 1,
        "buildargs": json.dumps(wanted.arguments),
        "labels": json.dumps(wanted.labels),
        "target": wanted.target,
        "networkmode": wanted.network,
        "cpusetcpus": allocation.cpus,
        "memory": allocation.memory,
        "memswap": allocation.memory,
    }
    with engine.memory.transfers.one():
        yield from engine.events(
            "/build", watch=watch, data=context, params=options, headers={"Content-Type": "application/x-tar"}
        )
