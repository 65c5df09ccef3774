"""Makes an image of what a container has changed, on top of the image that it ran."""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...common.errors import SdockerError
from ...plan import accounts
from ...store import changing, configs, layering, tree
from ...store.index import Stored
from ...store.squashfs import listing
from ...store.writing import Writer
from ...wire import operations as op
from ...wire.run import Description
from ...wire.store import LAYER
from ...wire.values import Image
from ..library import Library
from ..site import Site
from . import resolve, squashfs
from .container import ContainerFiles


class Note(NamedTuple):
    """What the user says of a new image."""

    changes: tuple[str, ...] = ()
    message: str = ""
    author: str = ""


def with_layer(config: dict[str, Any], note: Note, command: str) -> bytes:
    """The new layer is known by a random digest, as no archive of it is kept."""
    now = configs.stamp(time.time())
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
    # Without a range all files were the caller's. The image's keep their owners, and new ones are its user's.
    before = tree.Directory() if plan.has_range else listing(base.paths())
    acting = (0, 0) if plan.has_range else _acting_user(base, plan)

    def read(names: Sequence[bytes]) -> Iterator[layering.Member]:
        given = (b"./" + name + b"\0" for name in names)
        for info, content in files.members(["--no-recursion", "--null", "--files-from=-"], given):
            if not plan.has_range and info.uid == 0:
                node = tree.find(before, info.name)
                info.uid, info.gid = (node.metadata.uid, node.metadata.gid) if node else acting
            yield info, content

    def members() -> Iterator[layering.Member]:
        listed = b"".join(Site().download(op.ListChanges(container))).split(b"\0")
        changed, deleted, replaced = (
            [entry[1:] for entry in listed if entry[:1] == kind] for kind in (op.CHANGED, op.DELETED, op.REPLACED)
        )
        for path in deleted:
            yield layering.whiteout(path.decode(errors="surrogateescape"))
        for path in replaced:
            yield layering.opaque_mark(path.decode(errors="surrogateescape"))
        yield from read([*changed, *files.all_below(replaced)])

    return members


def commit(library: Library, container: op.ContainerInfo, names: Sequence[str], note: Note, pauses: bool) -> str:
    """Returns the image's ID."""
    plan = container.plan
    files = ContainerFiles(container.id, "commit")
    changing.apply({}, note.changes)
    with library.writing() as writer:
        base = _base(library, writer, plan.image)
        config = base.config() if base else configs.new_config(plan.image, (), 0)
        source = _changes(container.id, files, base, plan) if base else files.members
        with files.paused() if pauses and container.running else contextlib.nullcontext():
            stored = writer.add_layer(base, with_layer(config, note, " ".join(container.metadata.arguments)), source)
        library.name(writer, stored, names)
    return stored.entry.id
