"""Images that stand in for another's files: one that a user owns throughout, and one of a container's state."""

import contextlib
import posixpath
import secrets
import tarfile
from collections.abc import Callable, Iterable, Iterator

from ... import streams
from ...engine import containers, images
from ...engine.api import Engine, Refused
from ...errors import SdockerError
from ...frozen import replace
from ...model import Identity, Image
from ...plan.references import PRIVATE
from .shelf import Shelf

# apt would change to its own user for downloads, and notice that it can't.
APT_FILE, APT_SETTING = "etc/apt/apt.conf.d/99sdocker-root", b'APT::Sandbox::User "root";\n'
# Docker stacks no more than 125.
MAX_LAYERS = 100
# The containers that are there only to be read, which the reaper must leave alone.
SOURCES: set[str] = set()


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
def _files(shelf: Shelf, image_id: str, job: int) -> Iterator[Iterator[bytes]]:
    SOURCES.add(name := f"sdocker-{job}-source-{secrets.token_hex(6)}")
    try:
        with containers.files_of_image(shelf.engine, image_id, name) as files:
            yield files
    finally:
        SOURCES.discard(name)


def _watched(shelf: Shelf, archive: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in streams.gathered(archive):
        shelf.make_room()
        shelf.peer.progress("")
        yield chunk


def _made_once(shelf: Shelf, tag: str, make: Callable[[], None]) -> images.Stored:
    def work() -> None:
        if not images.find(shelf.engine, tag):
            make()

    def take() -> images.Stored | None:
        return shelf.take(lambda: images.find(shelf.engine, tag))

    if (stored := take()) is None:
        shelf.store.once(tag, work, lambda: shelf.peer.progress(""))
        if (stored := take()) is None:
            raise SdockerError("the copy of the image was removed just after it was made", "try again")
        shelf.ledger.note(stored.image.id)
    return stored


def owned(shelf: Shelf, image: Image, user: Identity, job: int) -> Image:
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
        original = images.find(shelf.engine, image.files)
        shelf.require_fit(2 * original.details["Size"] if original else 0)
        shelf.peer.progress(f"making your writable copy of {image.name}, once for this node")
        try:
            with _files(shelf, image.files, job) as files:
                images.create(shelf.engine, _watched(shelf, _given_to(user, files)), tag)
        except (tarfile.TarError, EOFError) as error:
            raise SdockerError(f"can't copy {image.name}: {error}", "try again") from None

    return replace(image, copy=_made_once(shelf, tag, make).image.id, owner=owner)


def _state_tag(uid: int, job: int, key: str) -> str:
    return f"{PRIVATE}/{uid}/job/{job}:{key}"


def remove_states(engine: Engine, uid: int, job: int) -> None:
    for tag in (tag for entry in images.listing(engine) for tag in entry["RepoTags"]):
        if tag.startswith(_state_tag(uid, job, "")):
            # One that is being read stays for eviction.
            with contextlib.suppress(Refused):
                images.remove(engine, tag)


@contextlib.contextmanager
def files_of_container(shelf: Shelf, container: str, job: int) -> Iterator[Iterator[bytes]]:
    """An archive of a sealed container, without what is mounted in it."""
    tag = _state_tag(shelf.uid, job, secrets.token_hex(8))
    shelf.make_room()
    try:
        state = _made_once(shelf, tag, lambda: containers.commit(shelf.engine, container, tag))
        with _files(shelf, state.image.id, job) as files:
            yield files
    finally:
        images.remove(shelf.engine, tag)


def of_container(shelf: Shelf, container: str, job: int, image: Image) -> Image:
    """The container must be sealed. `image` is what it was started from."""
    tag = _state_tag(shelf.uid, job, container[-12:])

    def make() -> None:
        shelf.make_room()
        below = images.find(shelf.engine, image.files)
        if below and len(below.details["RootFS"].get("Layers") or ()) < MAX_LAYERS:
            containers.commit(shelf.engine, container, tag)
        else:
            with files_of_container(shelf, container, job) as files:
                images.create(shelf.engine, _watched(shelf, files), tag)

    return replace(image, copy=_made_once(shelf, tag, make).image.id)
