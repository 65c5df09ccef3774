"""Runs a command of the node's as root of the user's range, so that it can reach the files of the range's ids."""

import os
from collections.abc import Sequence
from typing import NoReturn

from ..common.errors import SdockerError
from ..privileged import syscalls
from ..wire.operations import OpenRange
from . import signals
from .site import Site


def run(node: Site, argv: Sequence[str]) -> NoReturn:
    node.ask(OpenRange())
    syscalls.enter_namespace(node.handles[0], syscalls.USER_NAMESPACE)
    os.close(node.handles[0])
    signals.restore()
    try:
        os.execvp(argv[0], [*argv])
    except OSError as error:
        raise SdockerError(f"can't execute {argv[0]}: {error.strerror}", "name a command of the node's") from None
