"""Runs a command of the node's as root of the user's range, so that it can reach the files of the range's ids."""

import os
from collections.abc import Sequence
from typing import NoReturn

from ..common import signals, syscalls
from ..common.errors import SdockerError
from ..keeper import callers, own
from ..rootfs.namespaces import Namespaces


def run(argv: Sequence[str]) -> NoReturn:
    user = callers.own_identity()
    namespaces = Namespaces(*own.make_namespace(), user)
    if namespaces.range is None:
        raise SdockerError(f"{user.name} has no range of ids on {os.uname().nodename}", "ask the admins for one")
    inner = namespaces.inner(namespaces.maps(0, 0))
    namespaces.worker.end()
    syscalls.enter_namespace(inner, syscalls.USER_NAMESPACE)
    signals.execute(argv, os.environ, "name a command of the node's")
