"""`build`, by the engine's BuildKit."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from ..common.errors import SdockerError, tell
from ..images import build_cache
from ..images.packed import Packed
from ..plan import references
from . import images
from .layouts import Layout


class Input(NamedTuple):
    """What BuildKit builds from."""

    # A directory, or `-` for the archive.
    context: str
    # The Dockerfile, by its path and as text.
    path: str
    text: str
    # With the image's names, this tells the project's cache from others'.
    directory: str
    archive: IO[bytes] | None = None


def _destinations(
    cache: Layout, result: Layout, project: build_cache.Project, borrowed: Mapping[str, str]
) -> list[str]:
    """Links the blobs of the bases and of the last build into both layouts, and returns the options that name those.

    BuildKit sends no blob that a layout has already, and an archive of the result would take most of a rebuild's time.
    """
    manifest, blobs = project.last_build() or ("", {})
    os.makedirs(cache.blob(""))
    for digest, path in {**blobs, **borrowed}.items():
        os.symlink(path, cache.blob(digest))
    os.mkdir(result.path)
    os.symlink(f"{cache.path}/blobs", f"{result.path}/blobs")
    words = [f"--output=type=oci,tar=false,dest={result.path},compression=zstd"]
    words.append(f"--cache-to=type=local,dest={cache.path},mode=max,compression=zstd,ignore-error=true")
    if manifest in blobs:
        words.append(f"--cache-from=type=local,src={cache.path},digest=sha256:{manifest}")
    return words


def _keep(cache: Layout, project: build_cache.Project, borrowed: Mapping[str, str], image_id: str) -> None:
    """Saves what BuildKit has cached, apart from the bases' layers, which the next build makes again."""
    try:
        manifest = cache.top()[-64:]
        listing = cache.read(manifest)
        parts = listing.get("manifests") or [listing["config"], *listing["layers"]]
        digests = {manifest, *(part["digest"][-64:] for part in parts)} - {*borrowed}
        project.save(image_id, manifest, {digest: cache.blob(digest) for digest in digests})
    except OSError as error:
        tell(f"warning: this build's cache is not kept: {error.strerror}")
    except SdockerError as error:
        tell(f"warning: this build's cache is not kept: {error.message}; {error.hint}")


def _dated(image: Packed) -> Packed:
    """On a base that it got as a layout, BuildKit leaves the base's date, so this takes the last step's."""
    config = json.loads(image.config)
    config["created"] = (config.get("history") or [{}])[-1].get("created") or config.get("created")
    return Packed(json.dumps(config).encode(), image.layers)


def build(
    exchange: images.Exchange, given: Input, names: Sequence[str], arguments: Mapping[str, str], words: Sequence[str]
) -> str:
    """Builds an image into the store, and returns its ID. `words` are further arguments of Docker's."""
    engine = exchange.engine
    names = [*map(exchange.library.new_name, names)]
    argv = ["buildx", "build", "--builder=default", "--provenance=false", f"--file={given.path}"]
    argv += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    # No registry has a newer version of a digest.
    bases = [
        name for name in exchange.usable(images.bases(given.text, arguments)) if "--pull" not in words or "@" in name
    ]
    engine.start(meanwhile=lambda: [*map(exchange.stored_base, bases)])
    borrowed: dict[str, str] = {}
    for name in bases:
        base = exchange.base(name)
        if base:
            argv.append(f"--build-context={name}={base.context()}")
            borrowed |= {digest: base.blob(digest) for digest in os.listdir(base.blob(""))}
    identity = [given.directory, *(references.parse(name).repository for name in names)]
    with (
        tempfile.TemporaryDirectory(dir=engine.places.data) as scratch,
        build_cache.opened(exchange.library.stores.own, identity) as project,
    ):
        cache = Layout(f"{scratch}/cache")
        result = Layout(f"{scratch}/result")
        argv += [*words, *_destinations(cache, result, project, borrowed)]
        # A quiet build prints only BuildKit's ID, which is not the one that the store gives.
        output = subprocess.DEVNULL if "--progress=quiet" in words else sys.stderr
        if engine.call(*argv, "--", given.context, stdin=given.archive, stdout=output).returncode:
            if engine.call("buildx", "version", capture_output=True).returncode:
                raise SdockerError("BuildKit's client is not installed here", "for an admin: install docker-buildx")
            raise SdockerError("the build failed", "its output above has the cause")
        image_id = exchange.store(_dated(result.packed()), names).entry.id
        _keep(cache, project, borrowed, image_id)
    return image_id
