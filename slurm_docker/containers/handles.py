"""Checks the descriptors that a client offers as mount sources."""

import os
from collections.abc import Sequence

from ..common import mountinfo
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import is_within
from ..plan.model import Plan
from ..plan.mounts import HARMLESS_DEVICES, source_refusal
from ..wire.config import Config
from ..wire.helpers import Attachment
from ..wire.run import Handles


def _is_harmless_device(fd: int, path: str) -> bool:
    # Only these paths are worth a stat, which could hang on a user's own FUSE file system.
    return path in HARMLESS_DEVICES and os.fstat(fd).st_rdev == os.stat(path).st_rdev


def check(plan: Plan, offer: Handles, fds: Sequence[int], config: Config) -> list[Attachment]:
    sources = list(offer.sources)
    if len(sources) != sum(m.kind == "bind" for m in plan.mounts) or len(fds) != len(sources) - sources.count("absent"):
        raise SdockerError("the handles don't match the plan's mounts")
    handles, attachments = iter(fds), []
    # Below these, what is mounted later has to show inside, or a path that is not yet triggered would fail there.
    automounts = [entry.point for entry in mountinfo.read(kind="autofs")]
    for mount in plan.mounts:
        if mount.kind != "bind":
            attachments.append(Attachment(mount))
        elif (source := sources.pop(0)) != "absent":
            fd = next(handles)
            # The rules hold for where the handle really leads, whatever path the request named.
            path = os.readlink(f"/proc/self/fd/{fd}")
            genuine = mount.origin != "site" or path == os.path.realpath(mount.source)
            if refusal := source_refusal(path, mount.origin if genuine else "user", config):
                raise refusal
            # A later automount is not read-only inside, so a user who wants that has to add `rslave`.
            may_follow = not mount.read_only or mount.origin == "site"
            if may_follow and any(is_within(point, path) for point in automounts):
                mount = replace(mount, follows_host=True)
            attachments.append(Attachment(mount, fd, source == "file", _is_harmless_device(fd, path)))
    return attachments


def identities(attachments: Sequence[Attachment]) -> list[object]:
    """Equal for handles that lead to the same files. Read from /proc, which asks no file system."""
    found: list[object] = []
    for attachment in attachments:
        found.append(attachment.mount.target)
        if attachment.handle is not None:
            with open(f"/proc/self/fdinfo/{attachment.handle}") as file:
                found += [line for line in file if line.startswith(("mnt_id:", "ino:"))]
            found.append(os.readlink(f"/proc/self/fd/{attachment.handle}"))
    return found
