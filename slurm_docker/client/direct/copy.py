"""Direct mode can't change who owns an image's files, so for root inside it makes a copy that the user owns."""

import posixpath
import tarfile
from collections.abc import Iterable, Iterator

from ...common import streams
from ...common.errors import SdockerError
from ...common.frozen import replace
from ...images import copies
from ...images.store import ImageStore
from ...plan.accounts import APT_FILE, APT_SETTING
from ...plan.references import PRIVATE
from ...runtime import images
from ...wire.values import Identity, Image


def _given_to(user: Identity, archive: Iterable[bytes]) -> Iterator[bytes]:
    """Only headers change, and nothing is unpacked."""
    for info, content in streams.entries(archive):
        if info.ischr() or info.isblk() or f"/{info.name}" == APT_FILE:
            continue
        info.uid, info.gid, info.uname, info.gname, info.pax_headers = user.uid, user.gid, "", "", {}
        info.mode &= ~0o6000 if info.isreg() else ~0
        yield from streams.entry(info, content)
        if info.isdir() and f"/{info.name}" == posixpath.dirname(APT_FILE):
            yield from streams.file_entry(APT_FILE[1:], APT_SETTING, user.uid, user.gid)
    yield streams.TAR_END


def owned(store: ImageStore, image: Image, user: Identity, job: int) -> Image:
    tag = f"{PRIVATE}/{user.uid}/copy/{user.gid}:{image.id.rpartition(':')[2]}"

    def make() -> None:
        original = images.find(store.engine, image.id)
        store.require_fit(2 * original.details["Size"] if original else 0)
        store.peer.progress(f"making your writable copy of {image.name}, once for this node")
        try:
            with copies.files_of(store, image.id, job) as files:
                images.create(store.engine, copies.watched(store, _given_to(user, files)), tag)
        except (tarfile.TarError, EOFError) as error:
            raise SdockerError(f"can't copy {image.name}: {error}", "try again") from None

    return replace(image, copy=copies.made_once(store, tag, make).image.id, owner=f"{user.uid}:{user.gid}")
