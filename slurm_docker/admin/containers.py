"""Asks every keeper on this node for its containers, for `sdocker admin ps`."""

import os
import socket
from typing import NamedTuple

from ..common import names
from ..common.errors import SdockerError, tell
from ..wire import protocol, schema, site
from ..wire.operations import ContainerInfo, ListContainers

# The keeper of a suspended job doesn't answer.
PATIENCE_SECONDS = 5


class Row(NamedTuple):
    id: str
    name: str
    state: str
    job: int
    step: str
    user: str
    uid: int
    image: str
    image_id: str
    gpus: tuple[str, ...]
    started: str


def _ask(path: str, ended_too: bool) -> tuple[ContainerInfo, ...]:
    with socket.socket(socket.AF_UNIX) as keeper:
        keeper.settimeout(PATIENCE_SECONDS)
        keeper.connect(path)
        protocol.send(keeper, ListContainers(ended_too))
        frame = protocol.receive(keeper, protocol.MAX_REPLY, PATIENCE_SECONDS)
    if frame.holds(protocol.Failure):
        raise schema.load(protocol.Failure, frame.body).error()
    return schema.load(tuple[ContainerInfo, ...], schema.load(protocol.Done, frame.body).result)


def _row(job: int, uid: int, container: ContainerInfo) -> Row:
    return Row(
        id=container.id,
        name=container.name,
        state=container.state,
        job=job,
        step=container.plan.allocation.step,
        user=names.user(uid)[0],
        uid=uid,
        image=container.plan.image.name,
        image_id=container.plan.image.id,
        gpus=tuple(gpu.uuid for gpu in container.plan.gpus),
        started=container.started,
    )


def on_this_node(ended_too: bool) -> list[Row]:
    """Lists the containers of every keeper.

    The job and the user come from the name that sdockerd gave the socket. The rest is the keeper's word.
    """
    rows: list[Row] = []
    for name in os.listdir(site.KEEPERS) if os.path.isdir(site.KEEPERS) else []:
        job, uid, _ = map(int, name.split("."))
        try:
            rows += [_row(job, uid, container) for container in _ask(f"{site.KEEPERS}/{name}", ended_too)]
        except (FileNotFoundError, ConnectionRefusedError):
            continue
        except (OSError, SdockerError) as error:
            tell(f"warning: the keeper of job {job} did not list its containers: {str(error)[:200]!a}")
    return sorted(rows, key=lambda row: (row.job, row.started))
