"""`build`, by the engine's BuildKit. Its cache is kept in the user's store, so it follows them to other nodes."""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..client.library import Library
from ..common.errors import SdockerError
from ..plan import references
from ..store import archives, exporting, pins
from ..store.index import BUILD_CACHE
from ..store.packed import Layer, Packed
from ..store.writing import Writer
from . import images

OCI = "application/vnd.oci.image"


class Base(NamedTuple):
    """An image that `run` knows, as an OCI layout. BuildKit would ask a registry for one that it got by its name."""

    name: str
    context: str
    layers: list[str]


def _blob(layout: str, kind: str, chunks: Iterable[bytes]) -> dict[str, Any]:
    digest = hashlib.sha256()
    with open(partial := f"{layout}/partial", "wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        size = file.tell()
    os.renames(partial, f"{layout}/blobs/sha256/{digest.hexdigest()}")
    return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest.hexdigest()}", "size": size}


def _base(library: Library, name: str, directory: str) -> Base:
    """Written once for the job."""
    layout = f"{directory}/base-{str(library.inspect(name)['Id'])[-64:]}"
    if not os.path.exists(layout):
        image = exporting.packed(library.readable(name))
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            os.makedirs(f"{scratch}/layout/blobs")
            layers = [_blob(f"{scratch}/layout", "layer.v1.tar", layer.read()) for layer in image.layers]
            config = _blob(f"{scratch}/layout", "config.v1+json", [image.config])
            manifest = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", "config": config, "layers": layers}
            top = _blob(f"{scratch}/layout", "manifest.v1+json", [json.dumps(manifest).encode()])
            with open(f"{scratch}/layout/index.json", "w") as file:
                json.dump({"schemaVersion": 2, "manifests": [top], "annotations": {"layers": json.dumps(layers)}}, file)
            # Another step may have been quicker.
            with contextlib.suppress(OSError):
                os.rename(f"{scratch}/layout", layout)
    with open(f"{layout}/index.json") as file:
        index = json.load(file)
    digests = [layer["digest"] for layer in json.loads(index["annotations"]["layers"])]
    return Base(name, f"oci-layout://{layout}@{index['manifests'][0]['digest']}", digests)


def _on_stored_base(library: Library, writer: Writer, image: Packed, bases: Sequence[Base]) -> tuple[Packed, int]:
    """BuildKit knows a stored base by other layers than the store does. With how many of the layers are the base's."""
    config = json.loads(image.config)
    layers = config["rootfs"]["diff_ids"] or []
    below = [base for base in bases if layers[: len(base.layers)] == base.layers]
    base = max(below, key=lambda base: len(base.layers), default=None)
    if base is None or not library.find(base.name):
        return image, len(base.layers) if base else 0
    own = library.own_copy(writer, base.name).config()["rootfs"]["diff_ids"] or []
    config["rootfs"]["diff_ids"] = [*own, *layers[len(base.layers) :]]
    unread = [Layer(lambda: iter(()))] * len(own)
    return Packed(json.dumps(config).encode(), [*unread, *image.layers[len(base.layers) :]]), len(own)


def _store(library: Library, archive: str, names: Sequence[str], bases: Sequence[Base]) -> str:
    with library.writing() as writer, archives.opened(archive) as (built, *_):
        image, below = _on_stored_base(library, writer, built, bases)
        # On a base that it got as a layout, BuildKit leaves the base's date.
        config = json.loads(image.config)
        config["created"] = (config.get("history") or [{}])[-1].get("created") or config.get("created")
        stored = writer.add_packed(Packed(json.dumps(config).encode(), image.layers, names), base_layers=below)
        library.name(writer, stored, names)
    return stored.entry.id


def build(
    exchange: images.Exchange,
    context: str,
    dockerfile: str,
    names: Sequence[str],
    arguments: Mapping[str, str],
    words: Sequence[str],
) -> str:
    """`words` are further arguments of Docker's. Returns the image's ID."""
    engine, library = exchange.engine, exchange.library
    whole = [*map(library.new_name, names)]
    known = [] if "--pull" in words else exchange.known(images.bases(dockerfile, arguments))
    bases = [_base(library, name, engine.places.data) for name in known]
    project = (os.path.realpath(context), [references.parse(name).repository for name in whole])
    cache = pins.make_directory(
        library.stores.own, f"{BUILD_CACHE}/{hashlib.sha256(ascii(project).encode()).hexdigest()}"
    )
    with tempfile.TemporaryDirectory(dir=engine.places.data) as scratch:
        # A comma in its own path would end Docker's option.
        os.symlink(cache, link := f"{scratch}/cache")
        argv = ["buildx", "build", *(f"--build-context={base.name}={base.context}" for base in bases), *words]
        argv += [f"--build-arg={name}={value}" for name, value in arguments.items()]
        argv += [f"--cache-from=type=local,src={link}"] * os.path.exists(f"{link}/index.json")
        argv += [f"--cache-to=type=local,dest={link},mode=max,compression=zstd,ignore-error=true", "--provenance=false"]
        argv += [f"--output=type=docker,dest={scratch}/image.tar,compression=zstd", "--builder=default"]
        if engine.call(*argv, "--", context, stdout=sys.stderr).returncode:
            if engine.call("buildx", "version", capture_output=True).returncode:
                raise SdockerError("BuildKit's client is not installed here", "for an admin: install docker-buildx")
            raise SdockerError("the build failed", "its output above has the cause")
        return _store(library, f"{scratch}/image.tar", whole, bases)
