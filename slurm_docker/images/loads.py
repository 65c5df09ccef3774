"""Takes one image from a user, for direct mode or the classic builder, and gives Docker an archive of our making.

`docker load` would obey an archive's tags, and would skip a layer whose claimed digest it knows, so that a claim
alone would get a user another's layer. Here the tag is ours, and each layer must have the digest that it claims.

The upload is the image's config and then each uncompressed layer, each after its size in 8 bytes.
"""

import hashlib
import json
import tarfile
import threading
from collections.abc import Iterator
from typing import IO

from ..common import streams
from ..common.errors import SdockerError
from ..plan import references
from ..runtime import images
from ..runtime.images import Stored
from ..wire.protocol import PART_SIZE
from .store import ImageStore

MAX_CONFIG = 4 * 1024 * 1024
MAX_LAYERS = 127
REMAKE = "the file is damaged; save or copy it again"
# Each load costs root some memory and CPU time, so one user's queue up.
LOADS_PER_USER = 4


def _size(upload: IO[bytes]) -> int:
    return int(PART_SIZE.unpack(b"".join(streams.chunks_of(upload, PART_SIZE.size)))[0])


def _claims(config: bytes) -> list[str]:
    def exactly_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
        # Go matches keys in any case and lets the last one win, so Docker could read other claims than we do.
        for key in ("rootfs", "diff_ids"):
            if [name for name, _ in pairs if name.casefold() == key] not in ([], [key]):
                raise ValueError
        return dict(pairs)

    try:
        claims = json.loads(config.decode(), object_pairs_hook=exactly_once)["rootfs"]["diff_ids"] or []
        if isinstance(claims, list) and len(claims) <= MAX_LAYERS:
            return claims
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise SdockerError(f"the image's config does not list up to {MAX_LAYERS} layers", REMAKE)


def _layer(store: ImageStore, upload: IO[bytes], size: int, claim: str) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for chunk in streams.chunks_of(upload, size):
        store.make_room()
        digest.update(chunk)
        yield chunk
    if f"sha256:{digest.hexdigest()}" != claim:
        raise SdockerError(f"a layer is not the {str(claim)[:80]} that the image says it is", REMAKE)


def _archive(store: ImageStore, upload: IO[bytes], config: bytes, tag: str) -> Iterator[bytes]:
    names: list[str] = []
    total = 0
    for claim in _claims(config):
        names.append(f"layer-{len(names)}.tar")
        size = _size(upload)
        if 0 < size < tarfile.BLOCKSIZE:
            # containerd names a stack of layers by the digest of a short text, and would take that text for the stack.
            raise SdockerError("a layer is too short to be an archive", REMAKE)
        # Docker keeps the whole archive until it has unpacked every layer.
        total += size
        store.require_fit(size + total)
        yield from streams.entry(streams.header(names[-1], size), _layer(store, upload, size, claim))
    if upload.read(1):
        raise SdockerError("the image has more layers than its config lists", REMAKE)
    store.make_room(total)
    # Last, so that Docker loads nothing of an archive that was refused half-way.
    yield from streams.file_entry("config.json", config)
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": names}]
    yield from streams.file_entry("manifest.json", json.dumps(manifest).encode())
    yield streams.TAR_END


def load(store: ImageStore, tag: str, image: str = "") -> Stored:
    """`image` names one in the user's stores. Without it, the user has offered a file."""
    try:
        with store.cache.load_queues.setdefault(store.uid, threading.Semaphore(LOADS_PER_USER)):
            upload = streams.as_file(store.peer.upload(image))
            if (size := _size(upload)) > MAX_CONFIG:
                raise SdockerError("the image's config is larger than 4 MiB", REMAKE)
            config = b"".join(streams.chunks_of(upload, size))
            images.load(store.engine, streams.gathered(_archive(store, upload, config, tag)))
    except EOFError:
        raise SdockerError("the image ends too early", REMAKE) from None
    stored = images.find(store.engine, tag)
    if stored is None:
        raise SdockerError("Docker did not keep the image", "tell the admins; its log has more")
    store.hold(stored.image.id)
    # With another name already, it is either noted or an admin's.
    if all(name.startswith(references.PRIVATE) for name in (*stored.tags, *stored.digests)):
        store.cache.note(stored.image.id)
    return stored
