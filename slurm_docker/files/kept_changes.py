"""Adds a kept container's latest changes to its image. The keeper runs this, and gives it their list."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterator, Sequence

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..images import cuts, kept, lasting, places, writers
from ..images.index import Stored
from ..images.merger import Member
from ..wire import config
from ..wire.lasting import SAVED, Kept
from ..wire.operations import DELETED
from .commit import Note, with_layer
from .container import ContainerFiles

NOTE = Note(message="a kept container's changes")


def _layer(files: ContainerFiles, listed: Sequence[bytes]) -> Iterator[Member]:
    """Yields the changes, and the image's version of each file that only sdocker has changed.

    Such a file, as /etc/passwd, may have had changes of the user's at an earlier save.
    """
    left_out = {os.fsdecode(entry[1:]) for entry in listed if entry[:1] != DELETED} & files.opened.traces.keys()
    for info, content in files.layer(listed):
        left_out.discard(info.name)
        yield info, content
    yield from files.images_members(sorted(left_out))


def _merged(writer: writers.Writer, image: Stored, record: Kept) -> Stored:
    """Merges its top files unless they differ much in size, so that their number and the rewriting stay small."""
    shared = len(os.path.commonprefix([[*record.base_files], [file.key for file in image.entry.files]]))
    count = cuts.saves_to_join([os.path.getsize(path) for path in image.paths()[shared:]])
    if count < 2:
        return image
    settings = image.config()
    layers = sum(file.layers for file in image.entry.files[-count:])
    saves = itertools.takewhile(lambda step: step.get("comment") == NOTE.message, reversed(settings["history"]))
    dropped = min(layers, len([*saves]))
    del settings["history"][-dropped:]
    del settings["rootfs"]["diff_ids"][-dropped:]
    return writer.add_joined(image, count, with_layer(settings, NOTE, ""), layers - dropped + 1)


def _report_saved(missed: set[bytes]) -> None:
    sys.stdout.buffer.write(b"\0".join([*missed, SAVED]))
    sys.stdout.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def save(directory: str, pin: str, is_last: bool) -> None:
    listed = sys.stdin.buffer.read().split(b"\0")[:-1]
    began = int(time.time())
    record = kept.read(directory)
    store = lasting.store_of(directory)
    # What an earlier save could not free may take the space that this one needs.
    with contextlib.suppress(OSError):
        kept.free_earlier(directory)
    with writers.opened(store, places.of_node(config.read())) as writer:
        below = store.find(record.image)
        if below is None:
            raise SdockerError(f"the image of {record.name} is gone from {store.path}", "`sdocker export` its files")
        with contextlib.closing(ContainerFiles(record.id, "read")) as files:
            files.skips_missing = not is_last
            image = writer.add_layer(below, with_layer(below.config(), NOTE, ""), lambda: _layer(files, listed))
        record = replace(record, image=image.entry.id, saved=began, job=0 if is_last else record.job)
        kept.update(directory, pin, record)
        wanted = {entry[1:] for entry in listed if entry[:1] != DELETED and not is_last}
        _report_saved(wanted - {*map(os.fsencode, files.read_names)})
        kept.update(directory, pin, replace(record, image=_merged(writer, image, record).entry.id))
    kept.free_earlier(directory)
