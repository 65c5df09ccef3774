"""Keeps the store of the images of the node's Docker. sdockerd calls this in a fork that is not root."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Sequence

from ..common.errors import SdockerError
from ..common.units import parse_size, show_size
from ..wire import protocol, site
from ..wire.config import Config
from ..wire.site import NodeImage
from . import archives, cleanup, places, writers
from .index import Store, listed

# An image that has lost its last name stays for so long, for the tasks that have just looked it up.
GRACE_SECONDS = 600


def _is_open(path: str) -> bool:
    """Whether any process has the file open, as the server of a mounted layer has. Linux then grants no lease."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _free_unused(store: Store, names: Sequence[NodeImage]) -> None:
    in_docker = {(name.name, name.id) for name in names}
    for name in store.names():
        if (name.name, name.id) not in in_docker:
            cleanup.unname(store, name.name)
    # This is how Linux tells the holder of a lease that somebody is opening the file.
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    for image_id in listed(f"{store.path}/images"):
        stored = store.find(image_id) if "." not in image_id else None
        if stored and _is_open(stored.paths()[-1]):
            os.utime(store.entry_path(image_id))
    cleanup.collect(store, grace=GRACE_SECONDS)


def _make_room(store: Store, image: NodeImage, config: Config) -> None:
    """Docker's archive and the layers that are made of it are on the disk together."""
    needed = 2 * image.size + parse_size(config.images.min_free_space, "images.min_free_space")
    free = shutil.disk_usage(store.path).free
    if free < needed:
        message = f"converting {image.name} needs {show_size(needed)} in {store.path}, which has {show_size(free)}"
        raise SdockerError(message, "tell the admins, who can remove unused images from Docker")


def _convert(writer: writers.Writer, image: NodeImage, sdockerd: socket.socket) -> None:
    tempfile.tempdir = writer.directory
    sdockerd.send(b"?")
    try:
        with archives.opened(image.name, protocol.receive_upload(sdockerd)) as (packed, *_):
            writer.add_packed(packed, image.id)
    except SdockerError as error:
        raise SdockerError(f"can't convert {image.name}: {error.message}", error.hint) from None


def update(config: Config, names: Sequence[NodeImage], wanted: NodeImage | None, sdockerd: socket.socket) -> None:
    """`names` are all of Docker's. If the store lacks the wanted image, sdockerd is asked for its archive."""
    store = Store(site.node_store(config))
    _free_unused(store, names)
    with writers.opened(store, places.of_node(config)) as writer:
        known = store.find(wanted.id) if wanted else None
        if wanted and not (known and known.is_whole()):
            _make_room(store, wanted, config)
            _convert(writer, wanted, sdockerd)
        for name in names:
            stored = store.find(name.id)
            if stored and stored.is_whole() and store.name(name.name) is None:
                writer.name(stored, name.name, name.digest)
