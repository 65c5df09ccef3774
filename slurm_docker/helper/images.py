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
from ..plan.references import Reference
from ..wire import protocol, site
from ..wire.config import Config
from ..wire.site import NodeImage, NodeImages
from . import directories, docker, users

UPDATED = f"{directories.PRIVATE}/store-updated"
UPDATE_SECONDS = 3600
# For the rest of one connection. Nothing makes private images any more.
_not_private: set[tuple[int, Reference]] = set()


def _tags(entry: dict[str, Any]) -> list[str]:
    """The containerd store also lists among them the names that were pulled by digest."""
    return [tag for tag in entry.get("RepoTags") or [] if "@" not in tag]


def _is_private(tag: str) -> bool:
    return tag.startswith(f"{references.PRIVATE}/")


def _rows(entry: dict[str, Any] | None, uid: int | None, config: Config) -> Iterator[NodeImage]:
    """Yields one of Docker's images under each tag that this user sees. With no uid, under its public ones."""
    if entry is None:
        return
    for tag in _tags(entry):
        with contextlib.suppress(SdockerError):
            private = references.of_private_tag(uid, tag) if uid is not None and _is_private(tag) else None
            name = private or references.parse(tag)
            # This also refuses every name below sdocker.invalid, and so other users' private ones.
            if not references.refusal(name, config):
                yield _row(entry, name, is_private=private is not None)


def _row(entry: dict[str, Any], name: Reference, is_private: bool = False) -> NodeImage:
    prefix = f"{name.short_repository}@"
    digests = (known.removeprefix(prefix) for known in entry.get("RepoDigests") or [] if known.startswith(prefix))
    # Docker gives the time as a number only in its listing.
    created = entry["Created"] if isinstance(entry.get("Created"), int) else 0
    return NodeImage(str(name), entry["Id"], name.digest or next(digests, ""), created, entry["Size"], is_private)


def _rows_by_digest(entry: dict[str, Any] | None) -> Iterator[NodeImage]:
    """A private image may have its registry's digest too, which must not open it to others."""
    if entry is None or (_tags(entry) and all(map(_is_private, _tags(entry)))):
        return
    for known in entry.get("RepoDigests") or []:
        with contextlib.suppress(SdockerError):
            yield _row(entry, references.parse(known))


def _private(uid: int, name: Reference, config: Config) -> NodeImage | None:
    try:
        tag = references.private_tag(uid, name)
    except SdockerError:
        return None
    rows = _rows(docker.inspect(config.docker, tag), uid, config)
    return next((row for row in rows if row.is_private and row.name == str(name)), None)


def _look_up(uid: int | None, text: str, config: Config) -> NodeImage | None:
    """Finds an image by its name or ID. With no uid, only a public one."""
    if references.is_id(text):
        rows = _rows(docker.inspect(config.docker, text), uid, config)
        return min(rows, key=lambda row: row.is_private, default=None)
    name = references.parse(text)
    if refusal := references.refusal(name, config):
        raise refusal
    if uid is not None and (uid, name) not in _not_private:
        if private := _private(uid, name, config):
            return private
        if len(_not_private) < 1000:
            _not_private.add((uid, name))
    entry = docker.inspect(config.docker, str(name))
    rows = _rows_by_digest(entry) if name.digest else _rows(entry, None, config)
    # Docker also takes a name for the start of an ID, and a digest for an ID, so the name is compared.
    return next((row for row in rows if row.name == str(name)), None)


def _missing(text: str) -> NotFound:
    return NotFound(f"No such image: {text[:200]}", "`sdocker images` lists those that you can run here")


def _is_update_due() -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(UPDATED).st_mtime < time.time() - UPDATE_SECONDS
    return True


def find(client: socket.socket, uid: int, text: str, config: Config) -> None:
    try:
        if not text:
            found = [row for entry in docker.listing(config.docker) for row in _rows(entry, uid, config)]
        else:
            image = _look_up(uid, text, config)
            found = [image] if image else []
    except docker.Stopped:
        protocol.send(client, protocol.Done(NodeImages(is_stopped=True)))
        return
    protocol.send(client, protocol.Done(NodeImages(tuple(found))))
    # Docker is awake just now, so this is the time to free what it no longer has.
    if _is_update_due() and os.path.isdir(site.node_store(config)):
        client.shutdown(socket.SHUT_RDWR)
        update_store("", config)


def _pipe_archive(channel: socket.socket, image_id: str, config: Config) -> None:
    """Sends the image if the converter asks for it. Docker's socket stays with root, as it is as good as root."""
    if channel.recv(1):
        # A converter that has given up tells why by itself.
        with contextlib.suppress(protocol.Hangup):
            protocol.send_upload(channel, docker.save(config.docker, image_id))


def update_store(text: str, config: Config) -> None:
    """Everything that reads an image or touches the store happens in a fork that has given up root."""
    image = _look_up(None, text, config) if text else None
    if text and image is None:
        raise _missing(text)
    with open(UPDATED, "w"):
        os.utime(UPDATED)
    directories.provide(site.node_store(config), users.worker_ids()[0], 0o755)
    with open(directories.lock(image.id if image else UPDATED), "rb"):
        entries = docker.listing(config.docker)
        names = [row for entry in entries for row in (*_rows(entry, None, config), *_rows_by_digest(entry))]
        ours, theirs = socket.socketpair()

        def convert() -> bytes:
            users.become_worker()
            from ..images import node_store

            node_store.update(config, names, image, theirs)
            return b""

        result = users.start_fork(convert, theirs.fileno())
        theirs.close()
        with ours:
            _pipe_archive(ours, image.id if image else "", config)
        result()


def _own(uid: int, text: str, config: Config) -> NodeImage:
    image = _private(uid, references.parse(text), config)
    if image is None:
        raise _missing(text)
    return image


def save_private(uid: int, text: str, config: Config) -> Iterator[bytes]:
    return docker.save(config.docker, _own(uid, text, config).id)


def remove_private(uid: int, text: str, config: Config) -> None:
    docker.untag(config.docker, references.private_tag(uid, references.parse(_own(uid, text, config).name)))
