"""Makes an image of what a container has changed, on top of the image that it ran."""

import contextlib
import json
import os
import posixpath
import re
import secrets
import tarfile
import time
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

from ...common import programs
from ...common.errors import SdockerError
from ...plan import accounts
from ...store import changing, layering, writing
from ...store.index import Stored
from ...store.writing import Writer
from ...wire import operations as op
from ...wire.run import Description
from ...wire.store import LAYER
from ...wire.values import Image
from ..library import Library
from ..site import Site
from . import resolve, squashfs
from .container import ContainerFiles

DESCRIBED = re.compile(r"""^\w+ (?:"((?:[^"\\]|\\.)*)"|(\S+)) 0[0-7]* ([0-9]+) ([0-9]+)""", re.MULTILINE)


class Note(NamedTuple):
    """What the user says of a new image."""

    changes: tuple[str, ...] = ()
    message: str = ""
    author: str = ""


def with_layer(config: dict[str, Any], note: Note, command: str) -> bytes:
    """The new layer is known by a random digest, as no archive of it is kept."""
    now = writing.stamp(time.time())
    step = {"created": now, "created_by": command, "comment": note.message, "author": note.author}
    layers = [*(config["rootfs"]["diff_ids"] or ()), f"sha256:{secrets.token_hex(32)}"]
    changed = {
        "created": now,
        "comment": note.message,
        "author": note.author,
        "config": changing.apply(config.get("config") or {}, note.changes),
        "history": [*(config.get("history") or ()), step],
        "rootfs": {"type": "layers", "diff_ids": layers},
    }
    return json.dumps(config | changed).encode()


def _base(library: Library, writer: Writer, image: Image) -> Stored | None:
    """None if the image that the container ran can no longer be had."""
    with contextlib.suppress(SdockerError):
        if image.parts and not image.parts[0].startswith(LAYER):
            return library.own_copy(writer, image.name) if resolve(image.name).name == image.parts[0] else None
        is_named = not image.parts and not image.name.startswith("/")
        if is_named and library.inspect(image.name)["Id"] == image.id:
            return library.own_copy(writer, image.name)
    with contextlib.suppress(SdockerError):
        return None if image.copy else library.own_copy(writer, image.id)
    return None


def _owners(base: Stored, paths: Set[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for file in base.paths():
        text = os.fsdecode(b"".join(programs.output(["rdsquashfs", "--describe", file], "is the store whole?")))
        for quoted, plain, uid, gid in (match.groups("") for match in DESCRIBED.finditer(text)):
            if (path := (plain or re.sub(r"\\(.)", r"\1", quoted)).lstrip("/")) in paths:
                found[path] = int(uid), int(gid)
    return found


def _acting_user(base: Stored, plan: Description) -> tuple[int, int]:
    if plan.account:
        return plan.account.uid, plan.account.gid
    files = base.paths()[::-1] if plan.image.user else []
    passwd, group = (
        next(filter(None, (squashfs.text_of(file, name) for file in files)), "") for name in ("etc/passwd", "etc/group")
    )
    with contextlib.suppress(SdockerError):
        account = accounts.find(plan.image.user or "0", passwd, group)
        return account.uid, account.gid
    return 0, 0


def _changes(container: str, files: ContainerFiles, base: Stored, plan: Description) -> layering.Source:
    listed = b"".join(Site().download(op.ListChanges(container))).split(b"\0")
    changed, deleted, replaced = (
        [entry[1:] for entry in listed if entry[:1] == kind] for kind in (op.CHANGED, op.DELETED, op.REPLACED)
    )
    # Without a range all files were the caller's. The image's keep their owners, and new ones are its user's.
    owners = {} if plan.has_range else _owners(base, {*map(os.fsdecode, changed + replaced)})
    acting = (0, 0) if plan.has_range else _acting_user(base, plan)

    def read(names: Sequence[bytes], *words: str) -> Iterator[layering.Member]:
        listing = (b"./" + name + b"\0" for name in names)
        for info, content in files.members([*words, "--null", "--files-from=-"], listing) if names else ():
            if not plan.has_range and info.uid == 0:
                info.uid, info.gid = owners.get(info.name, acting)
            yield info, content

    def members() -> Iterator[layering.Member]:
        for directory, name in map(posixpath.split, map(os.fsdecode, deleted)):
            yield layering.special(posixpath.join(directory, layering.WHITEOUT + name), tarfile.REGTYPE, 0), ()
        for directory in map(os.fsdecode, replaced):
            yield layering.special(f"{directory}/{layering.OPAQUE}", tarfile.REGTYPE, 0), ()
        yield from read(changed, "--no-recursion")
        yield from read(replaced)

    return members


def commit(library: Library, container: op.ContainerInfo, names: Sequence[str], note: Note) -> str:
    """Returns the image's ID."""
    plan, files = container.plan, ContainerFiles(container.id, "commit")
    command = " ".join(container.metadata.arguments)
    changing.apply({}, note.changes)
    with library.writing() as writer:
        if base := _base(library, writer, plan.image):
            config, source = base.config(), _changes(container.id, files, base, plan)
        else:
            config, source = writing.new_config(plan.image, (), 0), files.members
        below: list[layering.Source | None] = [None] * len(config["rootfs"]["diff_ids"] or ())
        stored = writer.add(with_layer(config, note, command), [*below, source])
        library.name(writer, stored, names)
    return stored.entry.id
