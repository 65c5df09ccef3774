"""What the keeper may ask of the user's own process while it plans a container."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..common.errors import SdockerError, tell
from ..devices import observe
from ..wire import protocol
from ..wire.run import RunRequest
from ..wire.values import Image, Login
from .index import Stored, Stores

if TYPE_CHECKING:
    from ..wire.driver import Inventory


class User:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet

    def progress(self, line: str) -> None:
        if not self._quiet:
            tell(line)

    def warn(self, text: str) -> None:
        tell(f"warning: {text}")

    def fetch(self, stores: Stores, name: str, version: str, always: bool) -> Stored:
        from . import fetches

        return fetches.Fetch(stores, self, name, version).run(always)

    def login(self, registry: str) -> Login | None:
        if not os.path.exists(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")):
            return None
        from . import logins

        try:
            return logins.find(registry)
        except SdockerError as error:
            # A desktop's credential helper is seldom on the nodes, and most images need no login.
            tell(f"warning: pulling without a login: {error.message}")
            return None

    def usable(self, devices: Sequence[str]) -> Sequence[str]:
        return [path for path, errors in zip(devices, observe.access_errors(devices), strict=True) if 0 in errors]

    def inventory(self) -> "Inventory":
        from ..devices import inventory
        from ..wire import config

        return inventory.query(config.read().gpus.nvml_timeout_seconds)

    def image(self, request: RunRequest) -> tuple[Image, list[int]]:
        """Returns the request's image, with a descriptor of each of its parts."""
        from . import files, finder

        image = finder.Finder(self, request).image()
        handles: list[int] = []
        try:
            for part in image.parts:
                name, handle = files.handle(part)
                handles.append(handle)
                if name != part:
                    raise SdockerError(f"{image.name} has changed while its container started", "try again")
        except SdockerError:
            protocol.close_all(handles)
            raise
        return image, handles
