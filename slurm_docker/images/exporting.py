"""A stored image in the forms that other programs read."""

import hashlib
import json
import tarfile
from collections.abc import Iterator, Mapping, Sequence

from ..common import streams
from ..common.errors import SdockerError
from ..plan import enroot, references, settings
from . import layering, squashfs, tree
from .index import Stored
from .packed import Layer, Packed


def layer_of(path: str) -> tuple[Layer, str]:
    """With its digest. The file is read twice, which needs no scratch space."""

    def read() -> Iterator[bytes]:
        return streams.archive(layering.for_docker(squashfs.members(path)))

    digest, size = hashlib.sha256(), 0
    for chunk in read():
        digest.update(chunk)
        size += len(chunk)
    return Layer(read, size), f"sha256:{digest.hexdigest()}"


def packed(image: Stored) -> Packed:
    """It has one layer for each of the store's files, so its ID is another."""
    layers, digests = zip(*map(layer_of, image.paths()), strict=True)
    config = image.config() | {"rootfs": {"type": "layers", "diff_ids": digests}}
    # The history must have as many steps with a layer as there are layers.
    steps = [step | {"empty_layer": True} for step in config.get("history") or ()]
    config["history"] = steps + [{"created": config.get("created"), "created_by": "sdocker"}] * len(layers)
    return Packed(json.dumps(config).encode(), layers)


def docker_archive(images: Sequence[tuple[Stored, str]]) -> Iterator[bytes]:
    """Each image comes with its name, or with none."""
    manifest: dict[str, Mapping[str, object]] = {}
    written: set[str] = set()
    for image_id, image in {image.entry.id: image for image, _ in images}.items():
        converted, layers = packed(image), [f"{file.key}.tar" for file in image.entry.files]
        for name, layer in zip(layers, converted.layers, strict=True):
            if name not in written:
                written.add(name)
                yield from streams.entry(streams.header(name, layer.size or 0), layer.read())
        config = f"{hashlib.sha256(converted.config).hexdigest()}.json"
        yield from streams.file_entry(config, converted.config)
        names = [references.parse(name) for each, name in images if each.entry.id == image_id and name]
        tags = [*dict.fromkeys(name.short for name in names if not name.digest)]
        manifest[image_id] = {"Config": config, "RepoTags": tags or None, "Layers": layers}
    yield from streams.file_entry("manifest.json", json.dumps([*manifest.values()]).encode())
    yield streams.TAR_END


def write_squashfs(image: Stored, path: str) -> None:
    """One file, with the settings where enroot looks for them."""

    etc = tree.find(squashfs.listing(image.paths()), "etc") or tree.Directory()
    if not isinstance(etc, tree.Directory):
        raise SdockerError("the image's /etc is no directory, so a .sqsh has no place for its settings", "save a .tar")
    files = enroot.settings_files(settings.of_config("", "", image.config().get("config") or {}))

    def on_top() -> Iterator[layering.Member]:
        yield layering.header("etc", tarfile.DIRTYPE, etc.metadata), ()
        for name, text in files.items():
            yield streams.header(name, len(text.encode())), [text.encode()]

    squashfs.write(path, layering.Merge([*map(squashfs.source, image.paths()), on_top]))
