"""How the commands on containers find a kept one, which may be in the store alone."""

import contextlib
import os
from typing import TypeVar

from ...common.errors import NotFound, NotRunning, OutsideJob, SdockerError, suggest, tell
from ...images import kept, lasting, volumes
from ...wire import operations as op
from ...wire.files import Unreadable
from .. import is_docker
from .backends import container_keeper

Answer = TypeVar("Answer")


def _is_visible(directory: str) -> bool:
    """Whether a kept container shows under the name that we were called by.

    A script that removes all of Docker's containers must not take those that were not made under that name.
    """
    if not is_docker():
        return True
    with contextlib.suppress(Unreadable):
        return kept.read(directory).line.is_docker
    return False


def in_this_job(name: str) -> op.ContainerInfo | None:
    with contextlib.suppress(NotFound, OutsideJob):
        return container_keeper().ask(op.InspectContainer(name))
    return None


def meant_by(name: str) -> str:
    """Returns the directory of the kept container of this name, or "" if there is none or the job has another."""
    directory = kept.find(volumes.own_store(), name)
    if not directory or not _is_visible(directory):
        return ""
    found = in_this_job(name)
    return found.settings.request.kept if found and found.settings else directory


def described(name: str) -> op.ContainerInfo | None:
    directory = meant_by(name)
    return (in_this_job(name) or kept.info(directory)) if directory else None


def stopped(name: str) -> op.ContainerInfo | None:
    """Returns the kept container of this name if this job does not have it. Raises if it runs elsewhere."""
    directory = meant_by(name)
    if not directory or in_this_job(name):
        return None
    if lasting.users(directory):
        raise kept.in_use(directory)
    return kept.info(directory)


def explain(error: NotFound | OutsideJob, name: str) -> SdockerError:
    """Returns a better error for a name that no keeper knows, if that is a kept container's or is close to one."""
    if isinstance(error, NotRunning):
        return error
    if found := stopped(name):
        hint = f"`sdocker start {found.name}` starts it in a job; `sdocker commit {found.name} IMAGE` gets its files"
        return NotFound(f"the kept container {found.name} is not running", hint)
    directories = filter(_is_visible, lasting.directories(f"{volumes.own_store().path}/kept"))
    names = [os.path.basename(directory) for directory in directories]
    if name not in names and (near := suggest(name, names, "")):
        error.hint = f"{near} Otherwise, {error.hint}"
    return error


def ask_about(name: str, request: op.Operation[Answer]) -> Answer:
    try:
        return container_keeper().ask(request)
    except (NotFound, OutsideJob) as error:
        raise explain(error, name) from None


def with_kept(ended_too: bool) -> list[op.ContainerInfo]:
    """Returns the job's containers, and with `ended_too` the other kept ones. Outside a job there are only those."""
    directories = lasting.directories(f"{volumes.own_store().path}/kept") if ended_too else []
    found: list[op.ContainerInfo] = []
    try:
        found = container_keeper().containers(ended_too)
    except OutsideJob:
        if not ended_too or "SLURM_JOB_ID" in os.environ:
            raise
    for directory in filter(_is_visible, directories):
        try:
            if (other := kept.info(directory)).id not in [each.id for each in found]:
                found.append(other)
        except SdockerError as error:
            tell(f"warning: {error.message}\nhint: {error.hint}")
    return found


def ask(name: str, request: op.Operation[None]) -> None:
    """Asks the job's keeper. A kept container that this job is not running can be stopped and removed too."""
    if not isinstance(request, op.StopContainer | op.RemoveContainer) or not (directory := meant_by(name)):
        ask_about(name, request)
        return
    if in_this_job(name):
        container_keeper().ask(request)
    elif lasting.users(directory):
        raise kept.in_use(directory)
    if isinstance(request, op.RemoveContainer):
        kept.remove(directory)
