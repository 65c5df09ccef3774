"""Adds to a store. Every file is written apart and moved into place, and a name comes last, so no lock is needed."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import NamedTuple

from ..common import streams
from ..common.errors import SdockerError
from ..common.files import discard
from ..common.frozen import replace
from ..common.units import architecture
from ..plan import references
from ..wire import schema
from ..wire.store import MAX_FILES, Entry, LayerFile, Name, Places
from ..wire.values import Image
from . import archives, configs, cuts, merger, squashfs, staging
from .index import Store, Stored, is_whole, listed
from .merger import Source
from .packed import Layer, Packed
from .tree import DAMAGED, Directory

# Each takes some 100 MB, and more would only wait for Python's lock.
MAX_AT_ONCE = 4


def _id_of(config: bytes) -> str:
    return f"sha256:{hashlib.sha256(config).hexdigest()}"


class Part(NamedTuple):
    """The layers that share a file, with the digests that the image's config gives them."""

    key: str
    layers: Sequence[Layer]
    digests: Sequence[str]


class _Abandoned(Exception):
    """Another of the image's files has failed."""


def _key(below: str, contents: Sequence[str]) -> str:
    """Names a file. Its whiteouts depend on the files below, so the name of the next one is a part of its own.

    Version 1 named files in another way. So none of its files is found again, nor any that lies on one.
    """
    return hashlib.sha256(json.dumps([below, *contents]).encode()).hexdigest()


class Stack:
    """An image's files while they are written, the lowest first."""

    def __init__(self, writer: "Writer", files: Sequence[LayerFile] = ()) -> None:
        self.files = [*files]
        self._writer = writer
        self._budget = merger.Budget(writer.places.max_size, writer.places.max_files)
        self._is_abandoned = False

    def path(self, key: str) -> str:
        staged = f"{self._writer.directory}/{key}"
        return staged if os.path.exists(staged) else self._writer.store.layer_path(key)

    def key(self, contents: Sequence[str]) -> str:
        """Names the next file."""
        return _key(self.files[-1].key if self.files else "", contents)

    def _write(
        self, key: str, sources: Sequence[Source], below: Sequence[LayerFile], unfinished: Sequence[Future[None]] = ()
    ) -> None:
        def listing() -> Directory:
            for future in unfinished:
                future.result()
            return squashfs.listing([self.path(file.key) for file in below])

        if is_whole(self.path(key)):
            return
        try:
            squashfs.write(f"{self._writer.directory}/{key}", merger.Merge(sources, listing, self._budget))
        except archives.DAMAGE as error:
            raise SdockerError(f"a layer is cut short or damaged: {error}", DAMAGED) from None

    def add(self, key: str, layers: int, sources: Sequence[Source]) -> None:
        """Adds a file made of these sources, which are read only if the store lacks the file."""
        self._write(key, sources, self.files)
        self.files.append(LayerFile(key, layers))

    def _verified(self, layer: Layer, claim: str) -> Source:
        def chunks() -> Iterator[bytes]:
            digest = hashlib.sha256()
            for chunk in layer.read():
                if self._is_abandoned:
                    raise _Abandoned
                digest.update(chunk)
                yield chunk
            if f"sha256:{digest.hexdigest()}" != claim:
                raise SdockerError(f"a layer is not the {claim[:80]} that the image says it is", DAMAGED)
            # Some builders end a layer with its last file's last byte, or make one of no bytes.
            yield bytes(511) + streams.TAR_END

        return lambda: streams.entries(chunks())

    def add_parts(self, parts: Sequence[Part], at_once: int) -> None:
        """Writes this many files side by side. One that removes something waits at its end for those below it."""
        futures: list[Future[None]] = []
        with ThreadPoolExecutor(at_once) as pool:
            try:
                for key, layers, digests in parts:
                    sources = [*map(self._verified, layers, digests)]
                    futures.append(pool.submit(self._write, key, sources, [*self.files], [*futures]))
                    self.files.append(LayerFile(key, len(layers)))
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self._is_abandoned = True
                raise

    def add_copy(self, file: LayerFile, path: str, transfer: Callable[[str, str], object] = shutil.copyfile) -> None:
        if not is_whole(self.path(file.key)):
            transfer(path, f"{self._writer.directory}/{file.key}")
        self.files.append(file)

    def _shorten(self) -> None:
        count = cuts.files_to_join([os.path.getsize(self.path(file.key)) for file in self.files])
        joined = self.files[-count:]
        del self.files[-count:]
        self._budget = merger.Budget()
        sources = [squashfs.source(self.path(file.key)) for file in joined]
        self.add(self.key([file.key for file in joined]), sum(file.layers for file in joined), sources)

    def publish(self) -> tuple[LayerFile, ...]:
        if len(self.files) > MAX_FILES:
            self._shorten()
        for file in self.files:
            path = self._writer.store.layer_path(file.key)
            if self.path(file.key) != path:
                staging.publish_layer(self.path(file.key), path)
        return tuple(self.files)


class Writer:
    """Adds images and names to a store. While it has its directory, nothing is removed from the store."""

    def __init__(self, store: Store, places: Places, directory: str) -> None:
        self.store = store
        self.places = places
        self.directory = directory

    def _write(self, path: str, value: object) -> None:
        staged = f"{self.directory}/json"
        with open(staged, "wb") as file:
            file.write(schema.encode(value))
        staging.publish(staged, path)

    def _enter(self, entry: Entry) -> Stored:
        if earlier := self.store.entry(entry.id):
            former = {*earlier.former_files, *(file.key for file in earlier.files)}
            former -= {file.key for file in entry.files}
            entry = replace(entry, former_files=tuple(sorted(former)), blobs=entry.blobs or earlier.blobs)
        self._write(self.store.entry_path(entry.id), entry)
        return Stored(self.store, entry)

    def _layers_in_common(self, image: Packed, digests: Sequence[str]) -> int:
        """Counts the layers shared with the image that has its name now. The next version is likely to have them."""
        for name in image.names:
            if earlier := self.store.find(str(references.parse(name))):
                return len(os.path.commonprefix([[*digests], [*earlier.layers()]]))
        return 0

    def _parts(self, image: Packed, base_layers: int = 0) -> list[Part]:
        """Divides an image's layers into files. It takes the longest that the store has."""
        digests = configs.checked_config(image.config)["rootfs"]["diff_ids"] or []
        if len(image.layers) != len(digests):
            counts = f"the image has {len(image.layers)} layers, and its config lists {len(digests)}"
            raise SdockerError(counts, DAMAGED)
        ends = cuts.ends([layer.given_size() for layer in image.layers])
        ends |= {base_layers, self._layers_in_common(image, digests)}
        known = {*listed(f"{self.store.path}/layers")}
        parts: list[Part] = []
        start = 0
        below = ""
        while start < len(digests) or not parts:
            candidates = range(len(digests), start, -1)
            present = (end for end in candidates if f"{_key(below, digests[start:end])}.sqsh" in known)
            end = next(present, 0) or min((end for end in candidates if end in ends), default=len(digests))
            below = _key(below, digests[start:end])
            parts.append(Part(below, image.layers[start:end], digests[start:end]))
            start = end
        return parts

    def lacking(self, image: Packed) -> list[Layer]:
        """Returns the layers that `add_packed` is going to read."""
        parts = [part for part in self._parts(image) if not is_whole(self.store.layer_path(part.key))]
        return [layer for part in parts for layer in part.layers]

    def add_packed(self, image: Packed, image_id: str = "", base_layers: int = 0) -> Stored:
        """Adds an image. `image_id` is for Docker's containerd store, whose IDs are not the configs' digests."""
        stack = Stack(self)
        blobs = tuple(layer.blob for layer in image.layers if layer.blob)
        # A registry's layers are files of their own, but those of an archive can be read only one at a time.
        at_once = min(len(os.sched_getaffinity(0)), MAX_AT_ONCE) if len(blobs) == len(image.layers) else 1
        stack.add_parts(self._parts(image, base_layers), at_once)
        return self._enter(Entry(image_id or _id_of(image.config), image.config.decode(), stack.publish(), blobs))

    def add_layer(self, base: Stored | None, config: bytes, source: Source) -> Stored:
        """Makes an image of the config's last layer, on the files of a base that is in this store."""
        below = base.entry if base else Entry("", "", ())
        stack = Stack(self, below.files)
        stack.add(stack.key(configs.checked_config(config)["rootfs"]["diff_ids"][-1:]), 1, [source])
        return self._enter(Entry(_id_of(config), config.decode(), stack.publish(), below.blobs, below.is_unverified))

    def add_joined(self, image: Stored, count: int, config: bytes, layers: int) -> Stored:
        """Makes an image whose top `count` files are one, which stands for this many of the config's layers."""
        below = image.entry
        stack = Stack(self, below.files[:-count])
        stack.add(stack.key([_id_of(config)]), layers, [*map(squashfs.source, image.paths()[-count:])])
        return self._enter(Entry(_id_of(config), config.decode(), stack.publish(), below.blobs, below.is_unverified))

    def add_squashfs(self, path: str, image: Image) -> Stored:
        """Copies a file's squashfs as it is, and gives it these settings."""
        digest = hashlib.sha256()
        with open(copy := f"{self.directory}/copy", "wb") as file:
            for chunk in squashfs.bare_content(path):
                digest.update(chunk)
                file.write(chunk)
        digests = [f"sha256:{digest.hexdigest()}"]
        stack = Stack(self)
        stack.add_copy(LayerFile(stack.key(digests), 1), copy, os.rename)
        discard(copy)
        config = json.dumps(configs.new_config(image, digests, os.path.getmtime(path)))
        return self._enter(Entry(_id_of(config.encode()), config, stack.publish()))

    def add_stored(self, other: Stored) -> Stored:
        """Copies an image from any store, or brings one of this store to the present version."""
        other.check_whole()
        entry = other.entry
        if other.store.path == self.store.path and entry.version == Entry.version:
            return other
        own = self.store.find(entry.id)
        if own and own.is_whole() and not own.is_unverified():
            return own
        stack = Stack(self)
        for file, path in zip(entry.files, other.paths(), strict=True):
            if stack.files and entry.version == 1:
                # Version 1 kept needless whiteouts, which show as broken entries.
                stack.add(stack.key([file.key]), file.layers, [squashfs.source(path)])
            else:
                stack.add_copy(file, path)
        return self._enter(Entry(entry.id, entry.config, stack.publish(), entry.blobs, other.is_unverified()))

    def name(self, image: Stored, name: str, digest: str = "") -> Stored:
        size = sum(map(os.path.getsize, image.paths()))
        record = Name(name, image.entry.id, digest, configs.created(image.config()), size, architecture())
        self._write(self.store.name_path(name), record)
        return image._replace(name=record)


@contextlib.contextmanager
def opened(store: Store, places: Places) -> Iterator[Writer]:
    with staging.directory(store) as directory:
        yield Writer(store, places, directory)
