"""Direct mode can't change who owns an image's files, so for root inside it makes a copy that the user owns."""

import contextlib
import posixpath
import secrets
import tarfile
from collections.abc import Iterable, Iterator

from ..common import streams
from ..common.errors import SdockerError
from ..plan.accounts import APT_FILE, APT_SETTING
from ..wire.values import Identity, Image
from .api import Docker


@contextlib.contextmanager
def _files_of(docker: Docker, image: Image, job: int) -> Iterator[Iterator[bytes]]:
    """Yields an archive of the image, read from a container that never starts.

    Docker's export is no use here: in 26.1 it leaves the container's layer mounted for good.
    """
    name = f"sdocker-{job}-source-{secrets.token_hex(6)}"
    # Docker would fill each of the image's volumes.
    host = {"NetworkMode": "none", "Tmpfs": dict.fromkeys(image.volumes, "")}
    config = {"Image": image.id, "Entrypoint": ["none"], "Labels": {"sdocker.job": ""}, "HostConfig": host}
    with docker.call() as client:
        client.create_container_from_config(config, name)
    try:
        with docker.stream("GET", f"/containers/{name}/archive", params={"path": "/"}) as response:
            yield response.iter_content(streams.CHUNK)
    finally:
        with docker.call() as client:
            client.remove_container(name, v=True, force=True)


def _given_to(user: Identity, archive: Iterable[bytes]) -> Iterator[bytes]:
    """Makes the user the owner of an archive's files. Only headers change, and nothing is unpacked."""
    for info, content in streams.entries(archive):
        if info.ischr() or info.isblk() or f"/{info.name}" == APT_FILE:
            continue
        info.uid, info.gid = user.uid, user.gid
        info.uname = info.gname = ""
        info.pax_headers = {}
        if info.isreg():
            info.mode &= ~0o6000
        yield from streams.entry(info, content)
        if info.isdir() and f"/{info.name}" == posixpath.dirname(APT_FILE):
            yield from streams.file_entry(APT_FILE[1:], APT_SETTING, user.uid, user.gid)
    yield streams.TAR_END


def make(docker: Docker, image: Image, user: Identity, job: int, tag: str) -> None:
    """Makes the copy, as an image of one layer with this tag."""
    repository, version = tag.rsplit(":", 1)
    wanted = {"fromSrc": "-", "repo": repository, "tag": version}
    try:
        with _files_of(docker, image, job) as files:
            list(docker.events("/images/create", data=streams.gathered(_given_to(user, files)), params=wanted))
    except (tarfile.TarError, EOFError) as error:
        raise SdockerError(f"can't copy {image.name}: {error}", "try again") from None
