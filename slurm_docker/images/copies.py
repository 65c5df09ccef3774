"""Has Docker read an image's files, or keep those of a container that release 0.1 started as another image."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator

from ..common import streams
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan.references import PRIVATE
from ..runtime import containers, images
from ..runtime.api import Engine, Refused
from ..wire.values import Image
from .store import ImageStore


@contextlib.contextmanager
def files_of(store: ImageStore, image_id: str, job: int) -> Iterator[Iterator[bytes]]:
    store.cache.readers.add(name := f"sdocker-{job}-source-{secrets.token_hex(6)}")
    try:
        with containers.files_of_image(store.engine, image_id, name) as files:
            yield files
    finally:
        store.cache.readers.discard(name)


def watched(store: ImageStore, archive: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in streams.gathered(archive):
        store.make_room()
        store.peer.progress("")
        yield chunk


def made_once(store: ImageStore, tag: str, make: Callable[[], None]) -> images.Stored:
    def work() -> None:
        if not images.find(store.engine, tag):
            make()

    def take() -> images.Stored | None:
        return store.take(lambda: images.find(store.engine, tag))

    if (stored := take()) is None:
        store.state.once(tag, work, lambda: store.peer.progress(""))
        if (stored := take()) is None:
            raise SdockerError("the copy of the image was removed just after it was made", "try again")
        store.cache.note(stored.image.id)
    return stored


def _state_tag(uid: int, job: int, key: str) -> str:
    return f"{PRIVATE}/{uid}/job/{job}:{key}"


def remove_states(engine: Engine, uid: int, job: int) -> None:
    for tag in (tag for entry in images.listing(engine) for tag in entry["RepoTags"]):
        if tag.startswith(_state_tag(uid, job, "")):
            # One that is being read stays for eviction.
            with contextlib.suppress(Refused):
                images.remove(engine, tag)


@contextlib.contextmanager
def files_of_container(store: ImageStore, container: str, job: int) -> Iterator[Iterator[bytes]]:
    """An archive of a sealed container, without what is mounted in it."""
    tag = _state_tag(store.uid, job, secrets.token_hex(8))
    store.make_room()
    try:
        state = made_once(store, tag, lambda: containers.commit(store.engine, container, tag))
        with files_of(store, state.image.id, job) as files:
            yield files
    finally:
        images.remove(store.engine, tag)


def of_container(store: ImageStore, container: str, job: int, image: Image) -> Image:
    """The container must be sealed. `image` is what it was started from."""
    tag = _state_tag(store.uid, job, container[-12:])

    def make() -> None:
        store.make_room()
        containers.commit(store.engine, container, tag)

    return replace(image, copy=made_once(store, tag, make).image.id)
