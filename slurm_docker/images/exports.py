"""A stored image in the forms that other programs read."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial

from ..common import streams
from ..common.errors import SdockerError
from ..plan import enroot, references
from . import archives, merger, squashfs, tree
from .index import Stored
from .packed import Layer, Packed, measured


def _as_tar(path: str) -> Iterator[bytes]:
    return streams.archive(merger.for_docker(squashfs.members(path)))


def layer_of(path: str) -> tuple[Layer, str]:
    """Returns one of a store's files as a layer, with its digest."""
    return measured(partial(_as_tar, path))


def config_with(image: Stored, kept: int, new_layers: Sequence[str]) -> bytes:
    """Returns the config of an image that has `kept` of this one's layers, and then the new ones."""
    if not new_layers:
        return image.entry.config.encode()
    config = image.config()
    config["rootfs"]["diff_ids"] = [*image.layers()[:kept], *new_layers]
    # The history must have as many steps with a layer as there are layers.
    history = config.get("history") or []
    with_layers = [step for step in history if not step.get("empty_layer")]
    for step in with_layers[kept:]:
        step["empty_layer"] = True
    unexplained = len(config["rootfs"]["diff_ids"]) - len(with_layers[:kept])
    config["history"] = history + [{"created": config.get("created"), "created_by": "sdocker"}] * unexplained
    return json.dumps(config).encode()


def packed(image: Stored, names: Sequence[str] = ()) -> Packed:
    """Returns the image with one layer for each of the store's files, and so with another ID."""
    layers, digests = zip(*map(layer_of, image.paths()), strict=True)
    return Packed(config_with(image, 0, digests), layers, names)


def unmeasured(image: Stored) -> Packed:
    """Returns the image as `packed` does, but with blank digests. A reader who works those out then reads it once."""
    layers = [Layer(partial(_as_tar, path)) for path in image.paths()]
    return Packed(config_with(image, 0, [""] * len(layers)), layers)


def docker_archive(images: Sequence[tuple[Stored, str]]) -> Iterator[bytes]:
    """Yields what `save` writes. Each image comes with its name, or with ""."""

    def tags(image_id: str) -> list[str]:
        names = [references.parse(name) for image, name in images if image.entry.id == image_id and name]
        return [*dict.fromkeys(name.short for name in names if not name.digest)]

    by_id = {image.entry.id: image for image, _ in images}
    return archives.for_docker(packed(image, tags(image_id)) for image_id, image in by_id.items())


def write_squashfs(image: Stored, path: str) -> None:
    """Writes the image as one file, with its settings where enroot looks for them."""
    etc = tree.find(squashfs.listing(image.paths()), "etc") or tree.Directory()
    if not isinstance(etc, tree.Directory):
        raise SdockerError("the image's /etc is no directory, so a .sqsh has no place for its settings", "save a .tar")
    files = enroot.settings_files(image.image(""))

    def on_top() -> Iterator[merger.Member]:
        yield merger.header("etc", tarfile.DIRTYPE, etc.metadata), ()
        for name, text in files.items():
            yield streams.header(name, len(text.encode())), [text.encode()]

    squashfs.write(path, merger.Merge([*map(squashfs.source, image.paths()), on_top]))
