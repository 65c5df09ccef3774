"""Docker's calls on images."""

import base64
import contextlib
import json
import secrets
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..common.errors import SdockerError
from ..common.streams import CHUNK
from ..plan import settings
from ..plan.model import EMPTY_IMAGE
from ..plan.references import HUB, Reference
from ..wire.values import Image, Login
from .api import Engine, Refused, Unreachable

STALLED = "nothing arrived for {} s"


class Stored(NamedTuple):
    image: Image
    tags: list[str]
    digests: list[str]
    # All that Docker says of it.
    details: dict[str, Any]

    def came_from(self, name: Reference) -> bool:
        """Whether Docker knows that it pulled this from the name's repository.

        The containerd store never does: it lists every tag with a digest, which is the image's ID.
        """
        return bool(digest_among([known for known in self.digests if not known.endswith(self.image.id)], name))


class PullFailed(SdockerError):
    """Carries the registry's or Docker's own words."""


def _tags(entry: dict[str, Any]) -> list[str]:
    """The containerd store also lists among them the names that were pulled by digest."""
    return [name for name in entry.get("RepoTags") or [] if "@" not in name]


def find(engine: Engine, name: str) -> Stored | None:
    try:
        with engine.quick_call() as client:
            found = client.inspect_image(name)
    except Refused as error:
        if error.status == 404:
            return None
        raise
    return Stored(
        settings.of_config(name, found["Id"], found.get("Config") or {}),
        _tags(found),
        found.get("RepoDigests") or [],
        found,
    )


def digest_among(digests: Sequence[str], name: Reference) -> str:
    """Of Docker's REPOSITORY@DIGEST entries, the digest of the first that is from the name's repository."""
    return next((known.partition("@")[2] for known in digests if known.startswith(f"{name.short_repository}@")), "")


def empty(engine: Engine) -> Image:
    if not find(engine, EMPTY_IMAGE):
        with engine.call() as client:
            client.import_image_from_data(bytes(1024), *EMPTY_IMAGE.split(":"))
    stored = find(engine, EMPTY_IMAGE)
    if stored is None:
        raise SdockerError("Docker can't import an empty image", "see Docker's log")
    return stored.image


def _credentials(login: Login) -> dict[str, str]:
    server = "https://index.docker.io/v1/" if login.registry == HUB else login.registry
    secret = {"identitytoken": login.token} if login.token else {"password": login.password}
    return {"serveraddress": server, "username": login.username, **secret}


def _authority(login: Login | None) -> dict[str, bytes]:
    return {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(_credentials(login)).encode())} if login else {}


@contextlib.contextmanager
def _asking_a_registry(stall_seconds: int) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise PullFailed(error.explanation) from None
    except Unreachable as error:
        if "did not answer" not in error.message:
            raise
        raise PullFailed(STALLED.format(stall_seconds)) from None


def pull(
    engine: Engine, image: Reference, stall_seconds: int, login: Login | None
) -> Generator[dict[str, Any], None, None]:
    """Yields Docker's progress events. Closing the iterator cancels the pull.

    Not the SDK's pull: that has no time limit, hides errors in mid-stream, and would lend root's logins to everyone.
    """
    wanted = {"fromImage": image.repository, "tag": image.digest or image.tag or "latest"}
    events = engine.events("/images/create", params=wanted, headers=_authority(login), seconds=stall_seconds)
    latest: dict[object, object] = {}
    changed = time.monotonic()
    with engine.memory.transfers.one(), _asking_a_registry(stall_seconds), contextlib.closing(events):
        for event in events:
            # The containerd store is not silent when nothing arrives: it repeats itself ten times a second.
            if latest.get(event.get("id")) != event:
                latest[event.get("id")], changed = event, time.monotonic()
            elif time.monotonic() > changed + stall_seconds:
                raise PullFailed(STALLED.format(stall_seconds))
            yield event


def digest_in_registry(engine: Engine, image: Reference, stall_seconds: int, login: Login | None) -> str:
    with (
        _asking_a_registry(stall_seconds),
        engine.stream("GET", f"/distribution/{image}/json", stall_seconds, headers=_authority(login)) as response,
    ):
        return str(response.json()["Descriptor"]["digest"])


def history(engine: Engine, image_id: str) -> tuple[dict[str, object], ...]:
    with engine.call() as client:
        steps = client.history(image_id)
    return tuple(
        {
            "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(max(step["Created"], 0))),
            "created_by": step["CreatedBy"],
            "comment": step["Comment"],
            "size": step["Size"],
        }
        for step in reversed(steps)
    )


def listing(engine: Engine) -> list[dict[str, Any]]:
    with engine.call() as client:
        return [entry | {"RepoTags": _tags(entry)} for entry in client.images()]


def tag(engine: Engine, image_id: str, name: str) -> None:
    with engine.call() as client:
        client.tag(image_id, *name.rsplit(":", 1))


def remove(engine: Engine, name: str, force: bool = False) -> list[dict[str, str]]:
    """Takes a name away, and with its last one the image. Returns what Docker did."""
    try:
        with engine.call() as client:
            return list(client.remove_image(name, force=force) or [])
    except Refused as error:
        if error.status == 404:
            return []
        raise


def drop_broken_pulls(engine: Engine) -> bool:
    """The containerd store keeps what a cancelled pull had fetched for 8 hours, or until any prune (Docker 27.4 on).

    Returns False if that has to wait for a transfer, or for someone else's prune.
    """
    if not engine.has_containerd_store():
        return True
    try:
        with engine.call() as client:
            # An image's author could give it any label that was known.
            return engine.memory.transfers.if_none(lambda: client.prune_images({"label": secrets.token_hex(16)}))
    except Refused:
        return False


def load(engine: Engine, archive: Iterable[bytes]) -> None:
    for _ in engine.events("/images/load", data=archive, params={"quiet": "1"}):
        pass


def create(engine: Engine, files: Iterable[bytes], name: str) -> None:
    """An image of one layer, from an archive of its files."""
    repository, version = name.rsplit(":", 1)
    for _ in engine.events("/images/create", data=files, params={"fromSrc": "-", "repo": repository, "tag": version}):
        pass


def save(engine: Engine, names: Sequence[str]) -> Iterator[bytes]:
    with engine.stream("GET", "/images/get", params={"names": names}) as response:
        yield from response.iter_content(CHUNK)
