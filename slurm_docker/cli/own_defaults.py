"""The mounts and variables that the user's config file gives to each `sdocker run`."""

from collections.abc import Sequence

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import clean_path
from ..rootfs import sources
from ..wire import user_config
from ..wire.user_config import UserConfig
from ..wire.values import Mount
from . import is_docker, mount_syntax


def read() -> UserConfig:
    """Under the name docker, a container gets nothing that its command line has not asked for."""
    return UserConfig() if is_docker() else user_config.read()


def mounts(defaults: UserConfig, given: Sequence[Mount]) -> list[Mount]:
    """Returns those whose targets the command line has not taken."""
    taken = {clean_path(mount.target) for mount in given}
    try:
        found = [
            replace(mount_syntax.named(each.source, clean_path(each.target), "/"), read_only=each.read_only)
            for each in defaults.mounts.site
            if clean_path(each.target) not in taken
        ]
        sources.check(found, ())
    except SdockerError as error:
        raise SdockerError(f"{user_config.path()}: {error.message}", error.hint) from None
    return found
