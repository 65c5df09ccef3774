"""Sends a stored image to a registry, without the layers that the registry has already."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from ..common.errors import SdockerError
from ..plan.references import Reference
from . import exports, skopeo
from .index import Stored

# The media types of a manifest, a config and a new layer. skopeo sees for itself that the layer needs compressing.
DOCKERS = (
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
)
OCIS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.oci.image.layer.v1.tar",
)


def _split(image: Stored, available: int) -> tuple[int, list[str]]:
    """Returns how many of the lowest layers go as they were pulled, and the store's files that hold the rest.

    Only a whole file can be converted, so the division is the highest end of a file within `available` layers.
    """
    kept = 0
    for number, file in enumerate(image.entry.files):
        if not available or kept + file.layers > available:
            return kept, image.paths()[number:]
        kept += file.layers
    return kept, []


def _write(path: str, chunks: Iterable[bytes]) -> None:
    with open(path, "wb") as file:
        file.writelines(chunks)


class Upload:
    """An image as a directory that skopeo reads. Layers that were pulled are listed there, but have no file."""

    def __init__(self, image: Stored, directory: str) -> None:
        self._image = image
        self._directory = directory
        self._converted: dict[str, dict[str, Any]] = {}

    def _convert(self, path: str) -> dict[str, Any]:
        if path not in self._converted:
            layer, digest = exports.layer_of(path)
            _write(f"{self._directory}/{digest[7:]}", layer.read())
            self._converted[path] = {"digest": digest, "size": layer.size}
        return self._converted[path]

    def _prepare(self, available: int) -> None:
        kept, paths = _split(self._image, available)
        blobs = self._image.entry.blobs[:kept]
        is_oci = any(".docker." not in blob.media_type for blob in blobs)
        manifest_type, config_type, layer_type = OCIS if is_oci else DOCKERS
        pulled = [{"mediaType": blob.media_type, "digest": blob.digest, "size": blob.size} for blob in blobs]
        new = [{"mediaType": layer_type, **self._convert(path)} for path in paths]

        config = exports.config_with(self._image, kept, [layer["digest"] for layer in new])
        config_hash = hashlib.sha256(config).hexdigest()
        _write(f"{self._directory}/{config_hash}", [config])
        manifest = {
            "schemaVersion": 2,
            "mediaType": manifest_type,
            "config": {"mediaType": config_type, "digest": f"sha256:{config_hash}", "size": len(config)},
            "layers": pulled + new,
        }
        _write(f"{self._directory}/manifest.json", [json.dumps(manifest).encode()])

    def send(self, name: Reference, session: skopeo.Session) -> str:
        """Pushes the image, and returns its manifest's digest."""
        digest_file = f"{self._directory}/digest"
        words = ["--insecure-policy", "copy", "--quiet", f"--digestfile={digest_file}"]
        blobs = self._image.entry.blobs
        while True:
            self._prepare(len(blobs))
            try:
                session.run([*words, f"dir:{self._directory}", f"docker://{name}"], "dest-")
                break
            except skopeo.Failed as error:
                # skopeo opens a layer's file only if the registry neither has it nor can mount it from elsewhere.
                lacking = [n for n, blob in enumerate(blobs) if f"{blob.digest[7:]}: no such file" in error.message]
                if not lacking:
                    hint = "check the name, and your login with `sdocker login`"
                    raise SdockerError(f"can't push {name.short}: {error.message[-400:]}", hint) from None
                blobs = blobs[: lacking[0]]
        with open(digest_file) as file:
            return file.read().strip()
