"""Reads the archives of `docker save` and OCI's, and writes Docker's."""

import bz2
import contextlib
import gzip
import hashlib
import json
import lzma
import os
import posixpath
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from ..common import programs, streams
from ..common.errors import SdockerError
from ..common.units import architecture
from .packed import Layer, Packed

HINT = "it must be a whole SIF file, .sqsh file, `docker save` archive or OCI archive"
DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, KeyError, IndexError, TypeError,
          ValueError, AttributeError, RecursionError)  # fmt: skip
UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
ZSTD = b"\x28\xb5\x2f\xfd"
MAX_JSON = 4 * 1024 * 1024
NAME_KEYS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


def _is_compressed(start: bytes) -> bool:
    return start.startswith((*UNPACKERS, ZSTD))


def unpacked(file: IO[bytes]) -> Iterator[bytes]:
    start = file.read(6)
    whole = streams.as_file(chunk for part in ([start], streams.chunks_of(file)) for chunk in part)
    if start.startswith(ZSTD):
        return programs.output(["zstd", "--decompress", "--stdout"], HINT, streams.chunks_of(whole))
    unpacker = next((opener for magic, opener in UNPACKERS.items() if start.startswith(magic)), None)
    return streams.chunks_of(unpacker(whole) if unpacker else whole)


def _names(descriptor: Any) -> tuple[str, ...]:
    """Returns the image's name, if its annotations have one. The second key often holds only a tag."""
    given = [descriptor.get("annotations", {}).get(key, "") for key in NAME_KEYS]
    return tuple(name for name in given if "/" in name or ":" in name)[:1]


class _Archive:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self.tar = tar
        self.members = {posixpath.normpath(info.name): info for info in tar}

    def open(self, name: str) -> IO[bytes]:
        info = self.members.get(posixpath.normpath(name))
        file = self.tar.extractfile(info) if info else None
        if file is None:
            raise ValueError(f"it has no {name}")
        return file

    def small(self, name: str) -> bytes:
        return self.open(name).read(MAX_JSON + 1)

    def layer(self, name: str) -> Layer:
        file = self.open(name)
        is_compressed = _is_compressed(file.read(6))
        size = file.seek(0, os.SEEK_END)
        if is_compressed:
            return Layer(lambda: unpacked(self.open(name)), compressed_size=size)
        return Layer(lambda: unpacked(self.open(name)), size)

    def dockers(self) -> list[Packed]:
        return [
            Packed(self.small(entry["Config"]), [*map(self.layer, entry["Layers"] or [])], entry.get("RepoTags") or ())
            for entry in json.loads(self.small("manifest.json"))
        ]

    def ocis(self, index: Any, names: tuple[str, ...] = ()) -> Iterator[Packed]:
        def blob(descriptor: Any) -> str:
            return "blobs/" + str(descriptor["digest"]).replace(":", "/")

        for descriptor in index["manifests"]:
            fits = descriptor.get("platform", {}).get("architecture", architecture()) == architecture()
            if not fits or blob(descriptor) not in self.members:
                continue
            own = names or _names(descriptor)
            manifest = json.loads(self.small(blob(descriptor)))
            if "manifests" in manifest:
                yield from self.ocis(manifest, own)
            else:
                layers = [self.layer(blob(layer)) for layer in manifest["layers"]]
                yield Packed(self.small(blob(manifest["config"])), layers, own)


@contextlib.contextmanager
def _seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    if file.seekable():
        is_plain = not _is_compressed(file.read(6))
        file.seek(0)
        if is_plain:
            yield file
            return
    with tempfile.TemporaryFile() as copy:
        try:
            copy.writelines(unpacked(file))
            copy.seek(0)
        except gzip.BadGzipFile:
            raise
        except OSError as error:
            hint = "a compressed or piped archive needs room there; set TMPDIR, or give a plain file"
            raise SdockerError(f"can't unpack into {tempfile.gettempdir()}: {error}", hint) from None
        yield copy


@contextlib.contextmanager
def seekable(path: str, chunks: Iterable[bytes] | None = None) -> Iterator[IO[bytes]]:
    """Opens an archive uncompressed: the `chunks` if given, or else the path, or else stdin.

    Damage that shows while it is read is reported under the path's name.
    """
    with contextlib.ExitStack() as stack:
        try:
            given = streams.as_file(chunks) if chunks else stack.enter_context(open(path or sys.stdin.fileno(), "rb"))
        except OSError as error:
            raise SdockerError(f"can't read {path}: {error.strerror}", f"it must be on {os.uname().nodename}") from None
        try:
            yield stack.enter_context(_seekable(given))
        except DAMAGE as error:
            raise SdockerError(f"{path or 'the input'} is not an image: {error}", HINT) from None


@contextlib.contextmanager
def opened(path: str, chunks: Iterable[bytes] | None = None) -> Iterator[list[Packed]]:
    with seekable(path, chunks) as file, tarfile.open(fileobj=file, mode="r:") as tar:
        archive = _Archive(tar)
        if not {"manifest.json", "index.json"} & {*archive.members}:
            hint = "name a .sqsh or what `docker save` wrote; for plain files, as from `export`, use `sdocker import`"
            raise SdockerError(f"{path or 'the input'} is not an image: it has no manifest.json", hint)
        if "manifest.json" in archive.members:
            images = archive.dockers()
        else:
            images = [*archive.ocis(json.loads(archive.small("index.json")))]
        if not images:
            raise ValueError(f"it has no image for {architecture()}")
        yield images


@contextlib.contextmanager
def only_image(path: str) -> Iterator[Packed]:
    with opened(path) as images:
        if len(images) > 1:
            raise SdockerError(f"{path} holds {len(images)} images", "`sdocker load` it, and run one by its name")
        yield images[0]


def for_docker(images: Iterable[Packed]) -> Iterator[bytes]:
    """Yields an archive that `docker load` reads. A layer that several images have is written once."""
    manifest = []
    files: dict[str, str] = {}
    for image in images:
        digests = json.loads(image.config)["rootfs"]["diff_ids"] or []
        for digest, layer in zip(digests, image.layers, strict=True):
            if digest not in files:
                files[digest] = f"layer-{len(files)}.tar"
                # Reading a compressed layer twice needs no scratch space, which nodes are short of.
                size = sum(map(len, layer.read())) if layer.size is None else layer.size
                yield from streams.entry(streams.header(files[digest], size), layer.read())
        config = f"{hashlib.sha256(image.config).hexdigest()}.json"
        yield from streams.file_entry(config, image.config)
        layers = [files[digest] for digest in digests]
        manifest.append({"Config": config, "RepoTags": image.names or None, "Layers": layers})
    yield from streams.file_entry("manifest.json", json.dumps(manifest).encode())
    yield streams.TAR_END
