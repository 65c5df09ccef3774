"""Brings an image of version 1 of the store to the present version, when it is first used."""

import os
from collections.abc import Callable

from ..common import delegation
from ..common.errors import SdockerError
from ..wire.store import Places
from . import claims, writers
from .index import Stored


def migrated(stored: Stored, places: Places, progress: Callable[[str], None]) -> Stored:
    """Returns the updated image. In a site's store or on a full quota, that is the image as it was."""
    store = stored.store
    if not os.access(store.path, os.W_OK):
        return stored
    delegation.leave_to_task()

    def work(tell: Callable[[str], None]) -> None:
        with writers.opened(store, places) as writer:
            current = store.find(stored.entry.id)
            if current and current.needs_migration():
                tell(f"updating {stored.entry.id[7:19]} to this release's format")
                writer.add_stored(current)

    try:
        claims.once(store, stored.entry.id, work, progress)
    except (SdockerError, OSError) as error:
        progress(f"warning: {stored.entry.id[7:19]} can't be updated, and may list deleted files: {error}")
    return stored._replace(entry=store.entry(stored.entry.id) or stored.entry)
