"""What sdockerd does for the requests about containers and images that exist. Each returns the answer's body."""

import contextlib
import functools
import time
from collections.abc import Callable

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..containers import reaper, records, usage
from ..containers.job import Job, summary
from ..images import copies, loads, pulls
from ..images.store import ImageStore
from ..plan import references
from ..plan.model import Order
from ..privileged.process import seal
from ..runtime import containers, images
from ..runtime.api import Engine
from .connection import Connection


def _logs(job: Job, order: Order, channel: Connection) -> None:
    record = job.find(order.target)
    if record.details().plan.log_driver == "none":
        raise SdockerError(
            f"{record.name} keeps no log: its output went to its task", "start it with -d, or with --log-driver local"
        )
    for stream, data in containers.logs(Engine(job.config.docker), record.container, order, channel.on_hangup):
        channel.data(data, stream)


def export(job: Job, store: ImageStore, order: Order, channel: Connection) -> None:
    """Once no task runs in it."""
    record = job.find(order.target)
    while not (record.is_sealed or record.ended):
        with reaper.turn(record):
            record = records.load(record.container) or replace(record, ended="removed")
            if record.is_idle() and (shim := record.shim()):
                with contextlib.closing(shim):
                    job.pool.close_to_ranks(record.container)
                    records.save(record := replace(record, is_sealed=seal(shim)))
                break
        job.waiting()
        time.sleep(0.1)
    if not record.is_sealed:
        raise SdockerError("its files can't be closed to changes", "Docker's storage must be overlayfs")
    with copies.files_of_container(store, record.container, record.job) as files:
        for chunk in files:
            channel.data(chunk)


def _stats(job: Job, order: Order, _: Connection) -> object:
    wanted = [*map(job.find, order.names)] or [r for r in job.containers() if order.force or not r.ended]
    return [{"container": summary(record), **usage.measure(record)} for record in wanted]


ON_CONTAINERS: dict[str, Callable[[Job, Order, Connection], object]] = {
    "ps": lambda job, order, _: [summary(r) for r in job.containers() if order.force or not r.ended],
    "container": lambda job, order, _: summary(job.find(order.target)),
    "wait": lambda job, order, _: job.wait(job.find(order.target)),
    "kill": lambda job, order, _: job.signal(job.running(order.target), order.signal),
    "stop": lambda job, order, _: job.stop(job.find(order.target), order),
    "rm": lambda job, order, _: job.remove(job.find(order.target), order.force),
    "logs": _logs,
    "stats": _stats,
}


def _pull(store: ImageStore, order: Order, _: Connection) -> object:
    name, before = store.allowed(order.target), store.find(order.target)
    stored = pulls.pull(store, name, always=True).stored
    digests = [known.partition("@")[2] for known in stored.digests if known.startswith(f"{name.short_repository}@")]
    is_new = before is None or before.stored.image.id != stored.image.id
    return {"digest": name.digest or "".join(digests[:1]), "is_new": is_new}


def _load(store: ImageStore, order: Order, _: Connection) -> object:
    """An image without a name gets `target`, as the user could not see it otherwise."""
    names = [store.allowed(text) for text in order.names] or [references.parse(order.target)]
    stored = loads.load(store, references.private_tag(store.uid, names[0]))
    for name in names[1:]:
        store.name(stored.image.id, name)
    return stored.image.id


def _save(store: ImageStore, order: Order, channel: Connection) -> None:
    wanted = [store.take(functools.partial(store.get, text)) for text in order.names]
    for chunk in images.save(store.engine, [found.tag for found in wanted]):
        channel.data(chunk)


def _version(store: ImageStore, *_: object) -> object:
    info = store.engine.info()
    return {"Version": info["ServerVersion"], "ApiVersion": store.engine.api_version(), "Driver": info["Driver"]}


ON_IMAGES: dict[str, Callable[[ImageStore, Order, Connection], object]] = {
    "images": lambda store, *_: store.listing(),
    "image": lambda store, order, _: store.inspect(order.target),
    "tag": lambda store, order, _: store.tag(order.target, "".join(order.names[:1])),
    "rmi": lambda store, order, _: store.remove(order.target, order.force),
    "pull": _pull,
    "load": _load,
    "save": _save,
    "version": _version,
}
