"""What the node may ask of the user's process while it plans."""

import os
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import SdockerError, tell
from ..wire.values import Login

Upload = Callable[[], Iterator[bytes]]


class User:
    def __init__(self, upload: Upload | None = None, quiet: bool = False) -> None:
        self._upload, self._quiet = upload, quiet

    def progress(self, line: str) -> None:
        if not self._quiet:
            tell(line)

    def login(self, registry: str) -> Login | None:
        if not os.path.exists(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")):
            return None
        from ..runtime import logins

        try:
            return logins.find(registry)
        except SdockerError as error:
            # A desktop's credential helper is seldom on the nodes, and most images need no login.
            tell(f"warning: pulling without a login: {error.message}")
            return None

    def usable(self, devices: Sequence[str]) -> Sequence[str]:
        """Even to ask for reading is to ask the device filter, and it opens nothing."""
        return [path for path in devices if os.access(path, os.R_OK) or os.access(path, os.W_OK)]

    def image_file(self, name: str) -> tuple[str, int]:
        from . import files

        return files.handle(name)

    def upload(self) -> Iterator[bytes]:
        if self._upload is None:
            raise SdockerError("the node asked for a file that was not offered", "name the file by its path")
        return self._upload()
