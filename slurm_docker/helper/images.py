"""Shows users the images of the node's Docker, and has them converted into the node's store.

A user sees the names that the policy allows, and those that release 0.1 kept in Docker for that user alone.
Root reads only Docker's lists of names. An image's bytes pass through it unread.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

from ..common.errors import NotFound, SdockerError
from ..plan import references
from ..wire import protocol, site
from ..wire.config import Config
from ..wire.site import NodeImage, NodeImages
from . import directories, docker, users

UPDATED = f"{directories.PRIVATE}/store-updated"
UPDATE_SECONDS = 3600


def _rows(entry: dict[str, Any], uid: int | None, config: Config) -> Iterator[NodeImage]:
    """Yields one of Docker's images under each name that this user sees. With no uid, under its public ones."""
    digests = entry.get("RepoDigests") or []
    # Docker gives the time as a number only in its listing.
    created = entry["Created"] if isinstance(entry.get("Created"), int) else 0
    for tag in dict.fromkeys([*(entry.get("RepoTags") or []), *digests]):
        try:
            private = None if uid is None or "@" in tag else references.of_private_tag(uid, tag)
            name = private or references.parse(tag)
        except SdockerError:
            continue
        # This also refuses every name below sdocker.invalid, and so other users' private ones.
        if references.refusal(name, config):
            continue
        own_digests = (known.partition("@")[2] for known in digests if known.startswith(f"{name.short_repository}@"))
        digest = name.digest or next(own_digests, "")
        yield NodeImage(str(name), entry["Id"], digest, created, entry["Size"], private is not None)


def _listing(uid: int | None, config: Config) -> list[NodeImage]:
    return [row for entry in docker.listing(config.docker) for row in _rows(entry, uid, config)]


def _private(uid: int, text: str, config: Config) -> NodeImage | None:
    name = references.parse(text)
    try:
        tag = references.private_tag(uid, name)
    except SdockerError:
        return None
    entry = docker.inspect(config.docker, tag)
    rows = _rows(entry, uid, config) if entry else ()
    return next((row for row in rows if row.is_private and row.name == str(name)), None)


def _by_name(uid: int, text: str, config: Config) -> NodeImage | None:
    name = references.parse(text)
    if refusal := references.refusal(name, config):
        raise refusal
    if private := _private(uid, text, config):
        return private
    # Docker also takes a name for the start of an ID, and a digest for an ID, so the name is compared.
    entry = docker.inspect(config.docker, str(name))
    rows = _rows(entry, None, config) if entry else ()
    return next((row for row in rows if row.name == str(name)), None)


def _by_id(uid: int | None, text: str, config: Config) -> NodeImage | None:
    entry = docker.inspect(config.docker, text) if references.is_id(text) else None
    rows = _rows(entry, uid, config) if entry else ()
    return min(rows, key=lambda row: row.is_private, default=None)


def _is_update_due() -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(UPDATED).st_mtime < time.time() - UPDATE_SECONDS
    return True


def find(client: socket.socket, uid: int, text: str, config: Config) -> None:
    try:
        if not text:
            found = _listing(uid, config)
        else:
            image = _by_id(uid, text, config) if references.is_id(text) else _by_name(uid, text, config)
            found = [image] if image else []
    except docker.Stopped:
        protocol.send(client, protocol.Done(NodeImages(is_stopped=True)))
        return
    protocol.send(client, protocol.Done(NodeImages(tuple(found))))
    # Docker is awake just now, so this is the time to free what it no longer has.
    if _is_update_due() and os.path.isdir(site.node_store(config)):
        update_store("", config)


def _pipe_archive(channel: socket.socket, image_id: str, config: Config) -> None:
    """Sends the image if the converter asks for it. Docker's socket stays with root, as it is as good as root."""
    if channel.recv(1):
        # A converter that has given up tells why by itself.
        with contextlib.suppress(protocol.Hangup):
            protocol.send_upload(channel, docker.save(config.docker, image_id))


def update_store(text: str, config: Config) -> None:
    """Everything that reads an image or touches the store happens in a fork that has given up root."""
    image = _by_id(None, text, config)
    if text and image is None:
        raise NotFound(f"No such image: {text[:80]}", "`sdocker images` lists those that you can run here")
    with open(UPDATED, "w"):
        os.utime(UPDATED)
    directories.provide(site.node_store(config), users.worker_ids()[0], 0o755)
    with open(directories.lock(image.id if image else UPDATED), "rb"):
        names = _listing(None, config)
        ours, theirs = socket.socketpair()

        def convert() -> bytes:
            users.become_worker()
            from ..store import node_store

            node_store.update(config, names, image, theirs)
            return b""

        result = users.start_fork(convert, theirs.fileno())
        theirs.close()
        with ours:
            _pipe_archive(ours, image.id if image else "", config)
        result()


def _own(uid: int, text: str, config: Config) -> NodeImage:
    image = _private(uid, text, config)
    if image is None:
        raise NotFound(f"No such image: {text[:200]}", "`sdocker images` lists those that you can run here")
    return image


def save_private(uid: int, text: str, config: Config) -> Iterator[bytes]:
    return docker.save(config.docker, _own(uid, text, config).id)


def remove_private(uid: int, text: str, config: Config) -> None:
    docker.untag(config.docker, references.private_tag(uid, references.parse(_own(uid, text, config).name)))
