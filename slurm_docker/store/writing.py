"""Adds to a store. Every file is written apart and renamed into place, and a name comes last, so no lock is needed."""

import contextlib
import datetime
import hashlib
import json
import os
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any

from ..common import streams
from ..common.errors import SdockerError
from ..common.units import architecture
from ..plan import references, settings
from ..wire import schema
from ..wire.store import MAX_FILES, Blob, Entry, LayerFile, Name, Places
from ..wire.values import Image
from . import archives, layering, staging
from .index import Store, Stored, is_whole, listed
from .layering import DAMAGED, Source
from .packed import Layer, Packed


def checked_config(text: bytes) -> dict[str, Any]:
    try:
        config = dict(json.loads(text))
        schema.load(tuple[str, ...], config["rootfs"].setdefault("diff_ids", []) or [])
        schema.load(Image, schema.dump(settings.of_config("", "", config.get("config") or {})))
    except (*archives.DAMAGE, SdockerError):
        raise SdockerError("the image's config is malformed", DAMAGED) from None
    platform = f"{config.get('os') or 'linux'}/{config.get('architecture') or architecture()}"
    if platform != f"linux/{architecture()}":
        hint = f"use one that was built with --platform linux/{architecture()}"
        raise SdockerError(f"the image is for {platform[:80]}, and this node is linux/{architecture()}", hint)
    return config


def created(config: dict[str, Any]) -> int:
    with contextlib.suppress(ValueError):
        stamp = str(config.get("created"))
        zone = stamp[-6:] if stamp[-6:-5] in ("+", "-") else "+00:00"
        return int(datetime.datetime.fromisoformat(stamp[:19] + zone).timestamp())
    return 0


def _verified(layer: Layer, claim: str) -> Source:
    def chunks() -> Iterator[bytes]:
        digest = hashlib.sha256()
        for chunk in layer.read():
            digest.update(chunk)
            yield chunk
        if f"sha256:{digest.hexdigest()}" != claim:
            raise SdockerError(f"a layer is not the {claim[:80]} that the image says it is", DAMAGED)

    def members() -> Iterator[layering.Member]:
        try:
            yield from streams.entries(chunks())
        except tarfile.ReadError as error:
            # Some builders make a layer of no bytes.
            if str(error) != "empty file" or claim != f"sha256:{hashlib.sha256().hexdigest()}":
                raise

    return members


def _key(layers: Sequence[str], start: int, end: int) -> str:
    return hashlib.sha256(json.dumps([start == 0, *layers[start:end]]).encode()).hexdigest()


class Writer:
    """While it has its directory, nothing is removed from the store."""

    def __init__(self, store: Store, places: Places, directory: str) -> None:
        self.store, self.directory = store, directory
        self.limits = layering.Limits(places.max_size, places.max_files)

    def _write(self, path: str, value: object) -> None:
        with open(partial := f"{self.directory}/json", "wb") as file:
            file.write(schema.encode(value))
        staging.publish(partial, path)

    def _stack(self, layers: Sequence[str]) -> list[LayerFile]:
        """Of the files that the store has, those that hold the most of these layers from the bottom on."""
        stack: list[LayerFile] = []
        start, known = 0, {*listed(f"{self.store.path}/layers")}
        while end := next((n for n in range(len(layers), start, -1) if f"{_key(layers, start, n)}.sqsh" in known), 0):
            stack.append(LayerFile(_key(layers, start, end), end - start))
            start = end
        return stack

    def _convert(self, sources: Sequence[Source], key: str, is_base: bool) -> None:
        merge, partial = layering.Merge(sources, is_base, self.limits), f"{self.directory}/{key}"
        try:
            merge.run(lambda: layering.pack(partial, merge.archive(), len(os.sched_getaffinity(0))))
        except archives.DAMAGE as error:
            raise SdockerError(f"a layer is cut short or damaged: {error}", DAMAGED) from None

    def add(
        self,
        config: bytes,
        sources: Sequence[Source | None],
        splits: Sequence[int] = (),
        image_id: str = "",
        blobs: Sequence[Blob] = (),
    ) -> Stored:
        """`sources` has one for each of the config's layers, which is read only if the store lacks it.

        A new file ends after each of `splits` layers, as those below are likely to be in the next version too.
        """
        layers = checked_config(config)["rootfs"]["diff_ids"] or []
        if len(sources) != len(layers):
            raise SdockerError(f"the image has {len(sources)} layers, and its config lists {len(layers)}", DAMAGED)
        stack = self._stack(layers)
        done, below, new = sum(file.layers for file in stack), [], []
        ends = sorted({end for end in (*splits, len(layers)) if done < end <= len(layers)})
        if len(stack) + len(ends) > MAX_FILES:
            # Each file costs a process at every start, so the upper half becomes one.
            stack, merged = stack[: MAX_FILES // 2], stack[MAX_FILES // 2 :]
            below = [layering.of_file(self.store.layer_path(file.key)) for file in merged]
        for end in ends or [len(layers)] * bool(below or not stack):
            start, own = sum(file.layers for file in stack), sources[done:end]
            if None in own:
                raise SdockerError("a part of the image was removed from the store meanwhile", "try again")
            new.append(key := _key(layers, start, end))
            self._convert([*below, *filter(None, own)], key, start == 0)
            stack.append(LayerFile(key, end - start))
            done, below = end, []
        for key in new:
            staging.publish_layer(f"{self.directory}/{key}", self.store.layer_path(key))
        entry = Entry(
            image_id or f"sha256:{hashlib.sha256(config).hexdigest()}", config.decode(), tuple(stack), tuple(blobs)
        )
        self._write(self.store.entry_path(entry.id), entry)
        return Stored(self.store, entry)

    def add_packed(self, image: Packed, image_id: str = "", base_layers: int = 0) -> Stored:
        """Docker's containerd store has other IDs than the config's digest."""
        layers = checked_config(image.config)["rootfs"]["diff_ids"] or []
        earlier = next(filter(None, (self.store.find(str(references.parse(name))) for name in image.names)), None)
        common = len(os.path.commonprefix([layers, earlier.config()["rootfs"]["diff_ids"] or []])) if earlier else 0
        claims = [*layers, *[""] * len(image.layers)]
        return self.add(
            image.config,
            [*map(_verified, image.layers, claims)],
            (base_layers, common),
            image_id,
            [layer.blob for layer in image.layers if layer.blob],
        )

    def _copy(self, path: str, key: str) -> None:
        if not is_whole(self.store.layer_path(key)):
            shutil.copyfile(path, partial := f"{self.directory}/{key}")
            staging.publish_layer(partial, self.store.layer_path(key))

    def add_squashfs(self, path: str, image: Image) -> Stored:
        """As it is, with these settings."""
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            for chunk in streams.chunks_of(file):
                digest.update(chunk)
        layers = [f"sha256:{digest.hexdigest()}"]
        self._copy(path, _key(layers, 0, 1))
        return self.add(json.dumps(new_config(image, layers, os.path.getmtime(path))).encode(), [None])

    def add_stored(self, other: Stored) -> Stored:
        """From any store."""
        if other.store.path == self.store.path:
            return other
        for file, path in zip(other.entry.files, other.paths(), strict=True):
            self._copy(path, file.key)
        self._write(self.store.entry_path(other.entry.id), other.entry)
        return Stored(self.store, other.entry)

    def name(self, image: Stored, name: str, digest: str = "") -> Stored:
        record = Name(name, image.entry.id, digest, created(image.config()), sum(map(os.path.getsize, image.paths())))
        self._write(self.store.name_path(name), record)
        return image._replace(name=record)


def stamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat().replace("+00:00", "Z")


def new_config(image: Image, layers: Sequence[str], seconds: float) -> dict[str, Any]:
    return {
        "architecture": architecture(),
        "os": "linux",
        "created": stamp(seconds),
        "config": settings.to_config(image),
        "rootfs": {"type": "layers", "diff_ids": [*layers]},
    }


@contextlib.contextmanager
def opened(store: Store, places: Places) -> Iterator[Writer]:
    with staging.directory(store) as directory:
        yield Writer(store, places, directory)
