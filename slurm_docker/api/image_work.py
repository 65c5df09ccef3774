"""The API's work on images. Each function runs in a worker, since a store's writer handles signals and forks."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..common import streams
from ..common.workers import line
from ..files import commit as committing
from ..files.container import ContainerFiles
from ..images import build_cache, transfers
from ..images.callbacks import User
from ..images.library import Library
from ..keeper.client import Keeper
from ..plan import references
from ..wire import operations as op
from ..wire.values import Login

Credentials = Sequence[str] | None


class _Client(User):
    """Its login comes with its request, and progress goes to it as lines of JSON."""

    def __init__(self, credentials: Credentials) -> None:
        super().__init__()
        self._credentials = credentials
        self._is_first = True

    def progress(self, text: str) -> None:
        # The first comes before the registry has answered. Until a line is sent, a failure can still be a status.
        if not self._is_first:
            sys.stdout.buffer.write(line({"status": text}))
            sys.stdout.flush()
        self._is_first = False

    def warn(self, text: str) -> None:
        self._is_first = False
        self.progress(f"warning: {text}")

    def login(self, registry: str) -> Login | None:
        return Login(registry, *self._credentials) if self._credentials else super().login(registry)


def _library(credentials: Credentials) -> Library:
    known = Library()
    known.user = _Client(credentials)
    return known


def pull(image: str, credentials: Credentials) -> Iterator[bytes]:
    pulled = _library(credentials).pull(image)
    outcome = "Downloaded newer image" if pulled.is_new else "Image is up to date"
    yield line({"status": f"Digest: {pulled.digest}"})
    yield line({"status": f"Status: {outcome} for {references.parse(image).short}"})


def push(image: str, all_tags: bool, credentials: Credentials) -> Iterator[bytes]:
    known = _library(credentials)
    names = transfers.to_push(known, image, all_tags)
    known.inspect(str(names[0]))
    yield line({"status": f"The push refers to repository [{names[0].repository}]"})
    for name in names:
        digest = transfers.push(known, name)
        tag = name.tag or "latest"
        yield line({"status": f"{tag}: digest: {digest}"})
        yield line({"progressDetail": {}, "aux": {"Tag": tag, "Digest": digest}})


def describe(image: str) -> Iterator[bytes]:
    known = Library()
    yield line([known.inspect(image), known.history(image)])


def tag(source: str, target: str) -> Iterator[bytes]:
    Library().tag(source, target)
    yield line(None)


def remove(image: str, force: bool) -> Iterator[bytes]:
    known = Library()
    lines = known.remove(image, force)
    build_cache.prune(known.stores.own, everything=False)
    yield line(lines)


def prune(images: Sequence[str]) -> Iterator[bytes]:
    yield line(Library().prune(cached_too=False, ids=images))


def prune_build_cache() -> Iterator[bytes]:
    store = Library().stores.own
    before = build_cache.size(store)
    build_cache.prune(store, everything=True)
    yield line(before - build_cache.size(store))


def load() -> Iterator[bytes]:
    return (line({"stream": f"{text}\n"}) for text in transfers.load(Library(), ""))


def save(images: Sequence[str]) -> Iterator[bytes]:
    return transfers.save(Library(), images)


def import_files(name: str, changes: Sequence[str], message: str) -> Iterator[bytes]:
    note = committing.Note(tuple(changes), message or "Imported from -")
    yield line({"status": committing.import_files(Library(), "", name, note)})


def commit(container: str, name: str, note: Mapping[str, Any], pauses: bool) -> Iterator[bytes]:
    found = Keeper().ask(op.InspectContainer(container))
    yield line({"Id": committing.commit(Library(), found, name, committing.Note(**note), pauses)})


def changes(container: str) -> Iterator[bytes]:
    found = ContainerFiles(container, "read").differences()
    yield line([{"Path": f"/{path}", "Kind": "CAD".index(kind)} for kind, path in found])


def export(container: str) -> Iterator[bytes]:
    return streams.gathered(ContainerFiles(container, "read", pauses=True).exported())
