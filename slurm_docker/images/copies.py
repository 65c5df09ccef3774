"""Images that stand in for another's files: one that a user owns throughout, and one of a container's state."""

import contextlib
import posixpath
import secrets
import tarfile
from collections.abc import Callable, Iterable, Iterator

from ..common import streams
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan.references import PRIVATE
from ..runtime import containers, images
from ..runtime.api import Engine, Refused
from ..wire.values import Identity, Image
from .store import ImageStore

# apt would change to its own user for downloads, and notice that it can't.
APT_FILE, APT_SETTING = "etc/apt/apt.conf.d/99sdocker-root", b'APT::Sandbox::User "root";\n'
# Docker stacks no more than 125.
MAX_LAYERS = 100


def _given_to(user: Identity, archive: Iterable[bytes]) -> Iterator[bytes]:
    """Only headers change, and nothing is unpacked."""
    for info, content in streams.entries(archive):
        if info.ischr() or info.isblk() or info.name == APT_FILE:
            continue
        info.uid, info.gid, info.uname, info.gname, info.pax_headers = user.uid, user.gid, "", "", {}
        info.mode &= ~0o6000 if info.isreg() else ~0
        yield from streams.entry(info, content)
        if info.isdir() and info.name == posixpath.dirname(APT_FILE):
            yield from streams.file_entry(APT_FILE, APT_SETTING, user.uid, user.gid)
    yield streams.TAR_END


@contextlib.contextmanager
def _files(store: ImageStore, image_id: str, job: int) -> Iterator[Iterator[bytes]]:
    store.cache.readers.add(name := f"sdocker-{job}-source-{secrets.token_hex(6)}")
    try:
        with containers.files_of_image(store.engine, image_id, name) as files:
            yield files
    finally:
        store.cache.readers.discard(name)


def _watched(store: ImageStore, archive: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in streams.gathered(archive):
        store.make_room()
        store.peer.progress("")
        yield chunk


def _made_once(store: ImageStore, tag: str, make: Callable[[], None]) -> images.Stored:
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


def owned(store: ImageStore, image: Image, user: Identity, job: int) -> Image:
    """With one user's files only, root of a user namespace can change all of them."""
    owner = f"{user.uid}:{user.gid}"
    if image.owner == owner:
        return image
    source = image.files.rpartition(":")[2]
    tag = (
        _state_tag(user.uid, job, f"{user.gid}-{source}")
        if image.copy
        else f"{PRIVATE}/{user.uid}/copy/{user.gid}:{source}"
    )

    def make() -> None:
        original = images.find(store.engine, image.files)
        store.require_fit(2 * original.details["Size"] if original else 0)
        store.peer.progress(f"making your writable copy of {image.name}, once for this node")
        try:
            with _files(store, image.files, job) as files:
                images.create(store.engine, _watched(store, _given_to(user, files)), tag)
        except (tarfile.TarError, EOFError) as error:
            raise SdockerError(f"can't copy {image.name}: {error}", "try again") from None

    return replace(image, copy=_made_once(store, tag, make).image.id, owner=owner)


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
        state = _made_once(store, tag, lambda: containers.commit(store.engine, container, tag))
        with _files(store, state.image.id, job) as files:
            yield files
    finally:
        images.remove(store.engine, tag)


def of_container(store: ImageStore, container: str, job: int, image: Image) -> Image:
    """The container must be sealed. `image` is what it was started from."""
    tag = _state_tag(store.uid, job, container[-12:])

    def make() -> None:
        store.make_room()
        below = images.find(store.engine, image.files)
        if below and len(below.details["RootFS"].get("Layers") or ()) < MAX_LAYERS:
            containers.commit(store.engine, container, tag)
        else:
            with files_of_container(store, container, job) as files:
                images.create(store.engine, _watched(store, files), tag)

    return replace(image, copy=_made_once(store, tag, make).image.id)
