"""Reads an image from its registry: the manifest and the config as they are, and only the layers that are asked for."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

from ..common.errors import SdockerError
from ..common.files import size_below, size_of
from ..common.frozen import replace
from ..common.units import architecture, show_size
from ..plan.references import HUB, Reference
from ..wire.store import Blob, Places
from ..wire.values import Login
from . import archives, signatures, skopeo
from .packed import Layer, Packed
from .skopeo import Failed

TELL_SECONDS = 2
# Every processor of its architecture runs an image of these variants.
BASIC_VARIANTS = ("", "v1", "v8")


def _digest_of(text: bytes) -> str:
    return f"sha256:{hashlib.sha256(text).hexdigest()}"


def _checked_digest(descriptor: Any) -> str:
    """Returns the descriptor's digest, which is safe as a part of a path."""
    digest = str(descriptor["digest"])
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        raise ValueError(f"{digest[:80]!r} is not a SHA-256 digest")
    return digest


def _for_this_node(index: Any) -> str:
    """Returns the digest of the manifest that fits this node, from a list of manifests."""
    fitting = []
    for each in index["manifests"]:
        platform = each.get("platform") or {}
        if platform.get("os", "linux") == "linux" and platform.get("architecture", architecture()) == architecture():
            fitting.append(each)
    if not fitting:
        raise Failed(f"no image found for linux/{architecture()}")
    basic = [each for each in fitting if (each.get("platform") or {}).get("variant", "") in BASIC_VARIANTS]
    return _checked_digest((basic or fitting)[0])


def _read_layer(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from archives.unpacked(file)


class Remote:
    """An image in one registry, whose layers are downloaded into `directory`."""

    # That of the manifest or the list that the name stands for, as Docker shows it.
    digest: str
    image: Packed

    def __init__(self, name: Reference, source: Reference, session: skopeo.Session, places: Places, directory: str):
        """`source` differs from `name` if the registry is a mirror."""
        self._name = name
        self._source = source
        self._session = session
        self._places = places
        self._directory = directory
        self._policy = signatures.policy()
        self._manifest_digest = ""
        self._blobs: list[Blob] = []
        self._is_checked = False
        # Its one thread makes the downloads that the conversion waits for.
        self._downloader = ThreadPoolExecutor(1)
        self._downloads: dict[Blob, Future[None]] = {}
        self._is_abandoned = False

    def _watcher(self, total: int = 0) -> skopeo.Watch:
        """Returns a function that reports a download's progress, and raises if it stalls or grows too large."""
        size = size_below(self._directory)
        changed = told = time.monotonic()

        def watch() -> None:
            nonlocal size, changed, told
            if self._is_abandoned:
                raise SdockerError("its download was abandoned")
            now = time.monotonic()
            latest = size_below(self._directory)
            self._check_size(latest)
            if latest != size:
                size = latest
                changed = now
            if now > changed + self._places.stall_seconds:
                raise Failed(f"nothing arrived for {self._places.stall_seconds} s")
            if size and now > told + TELL_SECONDS:
                told = now
                self._session.progress(f"{self._name}: {show_size(size)} of {show_size(max(size, total))}")

        return watch

    def _check_size(self, size: int) -> None:
        if size > self._places.max_size:
            cause = f"it is larger than {show_size(self._places.max_size)}"
            raise SdockerError(cause, "use a smaller image; the site sets stores.max_image_size")

    def _inspect(self, source: Reference, *options: str) -> bytes:
        return self._session.run(["inspect", "--raw", *options, f"docker://{source}"], watcher=self._watcher)

    def _copy(self, source: Reference, transport: str, options: Sequence[str], total: int = 0) -> None:
        # skopeo would take a colon in the store's path for the start of a tag, so it gets a descriptor.
        fd = os.open(self._directory, os.O_RDONLY)
        destination = f"oci:/proc/self/fd/{fd}" if transport == "oci" else f"dir:{self._directory}/whole"
        words = [self._policy.option, "copy", "--quiet", "--remove-signatures", *options]
        try:
            self._session.run([*words, f"docker://{source}", destination], "src-", partial(self._watcher, total), [fd])
        except Failed as error:
            if refusal := re.search(r"(?:Source image rejected|loading trust policy): (.*)", error.message):
                raise Failed(f"the signature policy {self._policy.path} refuses it: {refusal[1][:250]}") from None
            raise
        finally:
            os.close(fd)

    def open(self) -> None:
        """Reads the manifest and the config."""
        text = self._inspect(self._source)
        self.digest = self._manifest_digest = _digest_of(text)
        try:
            manifest = json.loads(text)
            if "manifests" in manifest:
                self._manifest_digest = _for_this_node(manifest)
                text = self._inspect(replace(self._source, digest=self._manifest_digest))
                manifest = json.loads(text)
            if manifest.get("schemaVersion") == 1:
                self._convert_schema_1(text)
                return
            self._blobs = [
                Blob(self._name.repository, str(each.get("mediaType", "")), _checked_digest(each), int(each["size"]))
                for each in manifest["layers"] or ()
            ]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Failed(f"its manifest is malformed: {error!r}") from None
        config = self._inspect(replace(self._source, digest=self._manifest_digest), "--config")
        layers = [Layer(partial(self._read, blob), blob=blob) for blob in self._blobs]
        self.image = Packed(config, layers, [str(self._name)])

    def _convert_schema_1(self, text: bytes) -> None:
        """Has skopeo make the config that such an image lacks, for which it needs all of the layers."""
        with open(original := f"{self._directory}/schema1.json", "wb") as file:
            file.write(text)
        if self.digest == self._manifest_digest:
            # The digest leaves out the signature that the manifest contains.
            self.digest = skopeo.run(["manifest-digest", original]).decode().strip()
        converted = f"{self._directory}/whole"
        source = self._source if self._policy.is_strict else replace(self._source, digest=self.digest)
        self._copy(source, "dir", ["--format=v2s2"])
        self._is_checked = True
        manifest = json.loads(Path(converted, "manifest.json").read_bytes())
        config, *paths = (f"{converted}/{each['digest'][7:]}" for each in (manifest["config"], *manifest["layers"]))
        layers = [Layer(partial(_read_layer, path)) for path in paths]
        self.image = Packed(Path(config).read_bytes(), layers, [str(self._name)])

    def _path(self, blob: Blob) -> str:
        return f"{self._directory}/blobs/sha256/{blob.digest[7:]}"

    def _has(self, blob: Blob) -> bool:
        return os.path.exists(self._path(blob)) and size_of(self._path(blob)) == blob.size

    def _start_download(self, wanted: set[Blob]) -> None:
        self._downloads |= dict.fromkeys(wanted, self._downloader.submit(self._download, wanted))

    def _read(self, blob: Blob) -> Iterator[bytes]:
        """Yields empty chunks until the layer has arrived, so that its reader can give up meanwhile."""
        # The store may have lost a file since the pull began.
        if blob not in self._downloads and not self._has(blob):
            self._start_download({blob})
        while not self._has(blob):
            if wait([self._downloads[blob]], timeout=0.05).done:
                self._downloads[blob].result()
                break
            yield b""
        yield from _read_layer(self._path(blob))

    def _download(self, wanted: set[Blob]) -> None:
        # skopeo skips each layer for which it finds a file, so an empty file stands for one that isn't wanted.
        os.makedirs(f"{self._directory}/blobs/sha256", exist_ok=True)
        for blob in set(self._blobs) - wanted:
            open(self._path(blob), "ab").close()
        for blob in wanted:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(blob))
        total = sum(blob.size for blob in set(self._blobs) if blob in wanted or self._has(blob))
        self._check_size(total)
        self._copy_layers(total)
        if missing := [blob.digest for blob in wanted if not self._has(blob)]:
            raise Failed(f"its layer {missing[0]} is not in the registry, or has another size than its manifest says")

    def _copy_layers(self, total: int) -> None:
        options = ["--dest-oci-accept-uncompressed-layers"]
        if not self._policy.is_strict:
            self._copy(replace(self._source, digest=self._manifest_digest), "oci", options, total)
            return
        # A policy and a signature may be about a tag, so the copy goes by the name that the user gave. The registry
        # could answer with another manifest this time, and then the one that was checked would not be the one used.
        digest_file = Path(self._directory, "digest")
        try:
            self._copy(self._source, "oci", [*options, "--preserve-digests", f"--digestfile={digest_file}"], total)
            checked = digest_file.read_text().strip()
        except Failed as error:
            if "unknown flag" not in error.message:
                raise
            checked = self._copy_all_layers()
        if checked != self._manifest_digest:
            raise Failed("it changed in the registry during the pull")

    def _copy_all_layers(self) -> str:
        """Returns the manifest's digest. Before 1.6, skopeo keeps a manifest as it is only if it skips no layer."""
        self._copy(self._source, "dir", [], sum(blob.size for blob in self._blobs))
        for blob in self._blobs:
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{self._directory}/whole/{blob.digest[7:]}", self._path(blob))
        return _digest_of(Path(self._directory, "whole/manifest.json").read_bytes())

    @contextlib.contextmanager
    def downloading(self, layers: Sequence[Layer]) -> Iterator[None]:
        """Downloads these layers side by side. Within the block, each can be read as soon as it has arrived."""
        wanted = {layer.blob for layer in layers if layer.blob and not self._has(layer.blob)}
        if self._policy.is_strict and not self._is_checked:
            # Nothing is read before the signature policy has accepted the image.
            self._download(wanted)
        elif wanted:
            self._start_download(wanted)
        with self._downloader:
            try:
                yield
                for download in self._downloads.values():
                    download.result()
            except BaseException:
                self._is_abandoned = True
                raise


def _mirrors(name: Reference, places: Places) -> Sequence[str]:
    policy = signatures.policy()
    # Under a mirror's name an image would escape the policy's rules about Docker Hub.
    if name.registry != HUB or (policy.is_strict and policy.names_the_hub):
        return ()
    return places.mirrors


def find(name: Reference, places: Places, login: Login | None, directory: str, tell: Callable[[str], None]) -> Remote:
    """Opens the image. As in Docker, the node's mirrors stand in for Docker Hub if they can."""
    for mirror in _mirrors(name, places):
        host, _, path = re.sub(r"^https?://", "", mirror).rstrip("/").partition("/")
        source = replace(name, registry=host, path=f"{path}/{name.path}".lstrip("/"))
        trusting = replace(places, insecure=(*places.insecure, host)) if mirror.startswith("http:") else places
        session = skopeo.Session(host, trusting, None, tell)
        session.pauses = ()
        with contextlib.suppress(Failed):
            remote = Remote(name, source, session, places, directory)
            remote.open()
            session.pauses = skopeo.RETRY_SECONDS
            return remote
    remote = Remote(name, name, skopeo.Session(name.registry, places, login, tell), places, directory)
    remote.open()
    return remote
