"""`build`, where the site allows it."""

import contextlib
import re
import secrets
from collections.abc import Callable, Container, Iterator, Sequence

from ..common import streams
from ..common.errors import SdockerError
from ..plan import dockerfile, references
from ..runtime import builds, images
from ..runtime.api import Refused, Watch
from ..wire.operations import BuildImage
from ..wire.values import Allocation
from . import loads, sources
from .store import ImageStore


def _context(store: ImageStore, name: str, text: str) -> Iterator[bytes]:
    """Under a name that the user's own files can't have, and listed so that no COPY takes it."""
    yield from streams.file_entry(name, text.encode(errors="surrogateescape"))
    yield from streams.file_entry(".dockerignore", f"{name}\n.dockerignore\n".encode())
    for chunk in store.peer.upload():
        store.make_room()
        yield chunk


def _check(store: ImageStore, wanted: BuildImage) -> None:
    if not store.config.images.build:
        raise SdockerError(
            "this site's policy does not allow `build`",
            "build elsewhere and bring the file, or install with --container-remap-root and --container-save",
        )
    if wanted.network not in store.config.networks.allow:
        raise SdockerError(f"this site's policy does not allow the network {wanted.network!r}", "leave --network out")


def _base(store: ImageStore, text: str, pull: bool) -> str:
    image = sources.Finder(store).by_name(text, "always" if pull else "missing").image
    assert image
    if image.parts:
        # This builder needs it in Docker.
        tag = f"{references.PRIVATE}/{store.uid}/base:{image.id[-64:]}"
        stored = store.take(lambda: images.find(store.engine, tag)) or loads.load(store, tag, image.id)
    else:
        stored = store.get(image.id).stored
    if (stored.details.get("Config") or {}).get("OnBuild"):
        raise SdockerError(f"{text} has ONBUILD instructions, which are not supported", "use another base image")
    store.hold(stored.image.id)
    return stored.image.id


def _remove_steps(store: ImageStore, steps: Sequence[str], bases: Container[str]) -> None:
    for step in reversed(steps):
        with contextlib.suppress(SdockerError):
            left = images.find(store.engine, step)
            # Docker refuses those that the result is built on.
            if left and left.details.get("Parent") and not (left.tags or left.digests or left.image.id in bases):
                images.remove(store.engine, step)


def build(
    store: ImageStore, wanted: BuildImage, allocation: Allocation, show: Callable[[bytes], None], watch: Watch
) -> str:
    """Returns the image's ID."""
    _check(store, wanted)
    names = [store.allowed(text) for text in wanted.names]
    bases: dict[str, str] = {}

    def resolve(text: str) -> str:
        image_id = _base(store, text, wanted.pull)
        bases[image_id] = text
        return image_id

    text, name = dockerfile.rewrite(wanted.dockerfile, wanted.arguments, resolve), f".{secrets.token_hex(16)}"
    # Docker names the image of each step. A RUN could print the same words, but not in an event of their own.
    steps: list[str] = []
    result = ""
    try:
        for event in builds.build(store.engine, wanted, _context(store, name, text), name, allocation, watch):
            store.make_room()
            line = event.get("stream", "")
            steps += re.findall(r"\A ---> ([0-9a-f]{12})\n\Z", line)
            result = event.get("aux", {}).get("ID", result)
            line = re.sub(r"sha256:[0-9a-f]{64}", lambda match: bases.get(match[0], match[0]), line)
            show(line.encode(errors="replace"))
        if not result:
            raise SdockerError("the build made no image", "add an instruction after FROM")
        if result not in bases:
            store.cache.note(result)
        for each in names or [references.parse(f"unnamed:{result[-64:][:12]}")]:
            store.name(result, each)
    except Refused as error:
        raise SdockerError(f"the build failed: {error.explanation}", "see its output above") from None
    finally:
        _remove_steps(store, steps, bases)
    return result
