"""How these commands reach the job's keeper and the user's store, or in direct mode Docker's own command."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ...common import signals
from ...common.errors import NoNamespaces, SdockerError, report
from ...keeper.client import Keeper, Need, needs_keeper
from ...task.run import backend
from ...wire import config
from ...wire.operations import ListContainers

if TYPE_CHECKING:
    from ...images.library import Library


class Command(click.Command):
    """Ends with 1 on an error, as all of Docker's commands but `run` do."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SdockerError as error:
            report(error)
            sys.exit(1)


def container_keeper(need: Need = "any") -> Keeper:
    if not isinstance(node := backend(need=need), Keeper):
        raise needs_keeper("finding a container or a network")
    return node


def _is_direct_mode() -> bool:
    """Decides as `run` would, but without starting a keeper."""
    mode = os.environ.get("SDOCKER_MODE") or "auto"
    if mode != "auto" or not os.access(config.read().docker.socket, os.W_OK):
        return mode == "direct"
    from ...keeper import own

    try:
        os.close(own.make_namespace()[0])
    except NoNamespaces:
        return True
    return False


def real_docker() -> str | None:
    """Returns the path of Docker's own command, if the node has it."""
    for directory in (*os.get_exec_path(), "/usr/bin"):
        docker = shutil.which("docker", path=directory)
        if docker and os.path.basename(os.path.realpath(docker)) != "sdocker":
            return docker
    return None


def leave_to_docker_in_direct_mode() -> None:
    """In direct mode, executes Docker's own command with our words, since the images are Docker's there."""
    if not _is_direct_mode():
        return
    if docker := real_docker():
        signals.restore()
        os.execv(docker, ["docker", *sys.argv[1:]])
    raise SdockerError("in direct mode this is a job for Docker's own command, which is missing", "install it")


def library(quiet: bool = False) -> "Library":
    """In direct mode, someone who has named no store means Docker's images."""
    from ...images.library import Library

    if not os.environ.get("SDOCKER_STORE"):
        leave_to_docker_in_direct_mode()
    return Library(quiet)


def completing(names: Callable[[], list[str]]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
        with contextlib.suppress(SdockerError):
            return [name for name in names() if name.startswith(start)]
        return []

    return complete


container_names = completing(lambda: [each.name for each in Keeper().ask(ListContainers(ended_too=True))])
image_names = completing(lambda: [f"{row.repository}:{row.tag}" for row in library().listing() if row.tag])
