"""Directories in OCI's layout, through which BuildKit and the engine are given images and the build cache."""

import hashlib
import json
import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common import streams
from ..images import archives
from ..images.packed import Layer, Packed

OCI = "application/vnd.oci.image"


class Owners(NamedTuple):
    """The ids that exist in the engine."""

    uids: Sequence[range]
    gids: Sequence[range]

    def has_uid(self, info: tarfile.TarInfo) -> bool:
        return any(info.uid in part for part in self.uids)

    def has_gid(self, info: tarfile.TarInfo) -> bool:
        return any(info.gid in part for part in self.gids)


class Layout(NamedTuple):
    path: str

    def blob(self, digest: str) -> str:
        return f"{self.path}/blobs/sha256/{digest.removeprefix('sha256:')}"

    def read(self, digest: str) -> Any:
        with open(self.blob(digest), "rb") as file:
            return json.load(file)

    def top(self) -> str:
        """Returns the digest of the manifest that the index names."""
        with open(f"{self.path}/index.json", "rb") as file:
            return str(json.load(file)["manifests"][-1]["digest"])

    def config(self) -> Any:
        return self.read(self.read(self.top())["config"]["digest"])

    def context(self) -> str:
        """Returns the value for BuildKit's `--build-context`."""
        return f"oci-layout://{self.path}@{self.top()}"

    def _add(self, kind: str, chunks: Iterable[bytes]) -> dict[str, Any]:
        digest = hashlib.sha256()
        partial = f"{self.path}/partial"
        with open(partial, "wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
            size = file.tell()
        os.rename(partial, self.blob(digest.hexdigest()))
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest.hexdigest()}", "size": size}

    def _add_layer(self, chunks: Iterable[bytes], owners: Owners) -> dict[str, Any]:
        layer = self._add("layer.v1.tar", chunks)
        path = self.blob(layer["digest"])
        if not layer["size"]:
            return layer
        with tarfile.open(path, "r:") as archive:
            if all(owners.has_uid(info) and owners.has_gid(info) for info in archive):
                return layer
        with open(path, "rb") as file:
            os.unlink(path)
            return self._add("layer.v1.tar", _with_known_owners(streams.chunks_of(file), owners))

    def write(self, image: Packed, owners: Owners) -> None:
        os.makedirs(f"{self.path}/blobs/sha256")
        layers = [self._add_layer(layer.read(), owners) for layer in image.layers]
        config = json.loads(image.config)
        digests = [layer["digest"] for layer in layers]
        text = image.config
        if digests != config["rootfs"]["diff_ids"]:
            config["rootfs"]["diff_ids"] = digests
            text = json.dumps(config).encode()
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": self._add("config.v1+json", [text]),
            "layers": layers,
        }
        top = self._add("manifest.v1+json", [json.dumps(manifest).encode()])
        with open(f"{self.path}/index.json", "w") as file:
            json.dump({"schemaVersion": 2, "manifests": [top]}, file)

    def _layer(self, descriptor: Any) -> Layer:
        def read() -> Iterator[bytes]:
            with open(self.blob(descriptor["digest"]), "rb") as file:
                yield from archives.unpacked(file)

        if descriptor["mediaType"].endswith(".tar"):
            return Layer(read, descriptor["size"])
        return Layer(read, compressed_size=descriptor["size"])

    def packed(self, *names: str) -> Packed:
        manifest = self.read(self.top())
        config = Path(self.blob(manifest["config"]["digest"])).read_bytes()
        return Packed(config, [*map(self._layer, manifest["layers"] or ())], names)


def _with_known_owners(chunks: Iterable[bytes], owners: Owners) -> Iterator[bytes]:
    """Gives root the files of ids that the engine lacks, since it could not unpack those."""
    for info, content in streams.entries(chunks):
        if not owners.has_uid(info):
            info.uid = 0
        if not owners.has_gid(info):
            info.gid = 0
        info.pax_headers = {key: value for key, value in info.pax_headers.items() if key not in ("uid", "gid")}
        yield from streams.entry(info, content)
    yield streams.TAR_END
