"""The cache of builds' steps, which is kept in the user's store so that it follows them to other nodes.

build-cache/2/blobs/DIGEST   BuildKit's files. All projects share them.
build-cache/2/projects/KEY   A BuildRecord, which lists the blobs of a project's last build.
build-cache/2/partial/       One directory for each build that is under way.

A record lasts as long as the image that it built, unless the cache outgrows its limit. No blob is removed while a
build is under way, because a build on another node may be reading it.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..common.errors import SdockerError
from ..common.files import discard, refresh, size_below, size_of
from ..common.units import architecture, parse_size, show_size
from ..wire import schema
from ..wire.store import BuildRecord
from . import pins, staging
from .index import BUILD_CACHE, Store, listed

DEFAULT_LIMIT = "5g"


def limit() -> int:
    return parse_size(os.environ.get("SDOCKER_BUILD_CACHE_SIZE") or DEFAULT_LIMIT, "SDOCKER_BUILD_CACHE_SIZE")


def _area(store: Store) -> Store:
    """Returns the cache as a store of its own, so that a long build doesn't hold up the cleaning of images."""
    return Store(f"{store.path}/{BUILD_CACHE}/2")


def _read(path: str) -> BuildRecord | None:
    try:
        with open(path, "rb") as file:
            return schema.load(BuildRecord, json.load(file))
    except (FileNotFoundError, ValueError, SdockerError):
        return None


class Project(NamedTuple):
    """The part of the cache that a build reads and then replaces."""

    area: Store
    record_path: str
    scratch: str
    limit: int

    def last_build(self) -> tuple[str, dict[str, str]] | None:
        """Returns the digest of its cache's manifest, and the path of each of its blobs that is still whole."""
        record = _read(self.record_path)
        if record is None:
            return None
        paths = {digest: f"{self.area.path}/blobs/{digest}" for digest in record.blobs}
        whole = {digest: path for digest, path in paths.items() if size_of(path) == record.blobs[digest]}
        return record.manifest, whole

    def save(self, image_id: str, manifest: str, blobs: Mapping[str, str]) -> None:
        """Makes these files, given by their digests, the project's cache."""
        sizes = {digest: os.path.getsize(path) for digest, path in blobs.items()}
        if sum(sizes.values()) > self.limit:
            cause = f"its {show_size(sum(sizes.values()))} are more than the limit of {show_size(self.limit)}"
            raise SdockerError(cause, "raise SDOCKER_BUILD_CACHE_SIZE")
        os.makedirs(f"{self.area.path}/blobs", exist_ok=True)
        for digest, source in blobs.items():
            self._add(source, f"{self.area.path}/blobs/{digest}", sizes[digest])
        partial = f"{self.scratch}/record"
        with open(partial, "wb") as file:
            file.write(schema.encode(BuildRecord(image_id, manifest, sizes)))
        staging.publish(partial, self.record_path)

    def _add(self, source: str, path: str, size: int) -> None:
        if size_of(path) == size:
            return
        partial = f"{self.scratch}/{os.path.basename(path)}"
        shutil.copyfile(source, partial)
        if not staging.move_if_new(partial, path) and size_of(path) != size:
            staging.publish(partial, path)


@contextlib.contextmanager
def opened(store: Store, identity: Sequence[str]) -> Iterator[Project]:
    """Gives a build the cache of the project that `identity` names, and trims the whole cache afterwards."""
    area = _area(store)
    allowed = limit()
    key = hashlib.sha256(json.dumps([architecture(), *identity]).encode()).hexdigest()
    try:
        pins.make_directory(store, os.path.relpath(area.path, store.path))
    except OSError as error:
        raise staging.cannot_write(store, error) from None
    with staging.directory(area) as scratch:
        yield Project(area, f"{area.path}/projects/{key}", scratch, allowed)
    prune(store, everything=False)


def size(store: Store) -> int:
    """Returns the bytes that the cache takes."""
    return size_below(f"{store.path}/{BUILD_CACHE}")


def _digests(directory: str) -> list[str]:
    """Lists what is named by a digest, which leaves out NFS's names for removed files that are still open."""
    return [name for name in listed(directory) if re.fullmatch("[0-9a-f]{64}", name)]


def _records(area: Store) -> dict[str, BuildRecord | None]:
    """Returns the records by their paths, the newest first."""
    times = {}
    for name in _digests(f"{area.path}/projects"):
        path = f"{area.path}/projects/{name}"
        with contextlib.suppress(FileNotFoundError):
            times[path] = os.stat(path).st_mtime_ns
    return {path: _read(path) for path in sorted(times, key=times.__getitem__, reverse=True)}


def prune(store: Store, everything: bool) -> None:
    """Frees the cache of images that are gone, and the oldest beyond the limit, or else everything."""
    area = _area(store)
    allowed = 0 if everything else limit()
    # Version 1 had a directory for each project here. Its copies of bases may have been merged wrongly.
    for name in _digests(f"{store.path}/{BUILD_CACHE}"):
        shutil.rmtree(f"{store.path}/{BUILD_CACHE}/{name}", ignore_errors=True)
    present = _digests(f"{area.path}/blobs")
    kept: dict[str, int] = {}
    for path, record in _records(area).items():
        if record and store.entry(record.image) and sum((kept | record.blobs).values()) <= allowed:
            kept |= record.blobs
        else:
            discard(path)
    # A build shows itself before it reads a record. So one that we don't see now has missed those that were removed.
    refresh(f"{area.path}/partial")
    if staging.other_writers(area):
        return
    needed = {digest for record in _records(area).values() if record for digest in record.blobs}
    for digest in {*present} - needed:
        discard(f"{area.path}/blobs/{digest}")
