"""How these commands reach sdockerd, and what they do without it."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ...client import signals
from ...client.callbacks import User
from ...client.run import backend
from ...client.site import Site, needs_daemon
from ...common.errors import SdockerError, report
from ...wire import config, protocol
from ...wire.operations import ListContainers

if TYPE_CHECKING:
    from ...client.library import Library


class Command(click.Command):
    """Ends with 1 on an error, as all of Docker's commands but `run` do."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SdockerError as error:
            report(error)
            sys.exit(1)


def container_keeper() -> Site:
    if not isinstance(node := backend(), Site):
        raise needs_daemon("finding a container")
    return node


def library(quiet: bool = False) -> "Library":
    """Where there is no sdockerd, someone who may use Docker and has named no store means Docker's images."""
    from ...client.library import Library

    is_site = os.environ.get("SDOCKER_MODE") != "direct" and os.path.exists(protocol.SOCKET)
    if not is_site and not os.environ.get("SDOCKER_STORE") and os.access(config.read().docker.socket, os.W_OK):
        image_keeper()
    return Library(quiet)


def image_keeper(user: User | None = None) -> Site:
    """In direct mode Docker's images are the user's own, so Docker's own command takes over."""
    if isinstance(node := backend(user), Site):
        return node
    for directory in (*os.get_exec_path(), "/usr/bin"):
        docker = shutil.which("docker", path=directory)
        if docker and os.path.basename(os.path.realpath(docker)) != "sdocker":
            signals.restore()
            os.execv(docker, ["docker", *sys.argv[1:]])
    raise SdockerError("without sdockerd this is a job for Docker's own command, which is missing", "install it")


def completing(names: Callable[[Site], list[str]]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
        with contextlib.suppress(SdockerError):
            if os.path.exists(protocol.SOCKET):
                return [name for name in names(Site()) if name.startswith(start)]
        return []

    return complete


container_names = completing(lambda node: [each.name for each in node.ask(ListContainers(ended_too=True))])
image_names = completing(lambda _: [f"{row.repository}:{row.tag}" for row in library().listing() if row.tag])
