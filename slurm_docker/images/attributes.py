"""Which of a file's extended attributes belong to an image."""

from collections.abc import Mapping

PREFIX = "SCHILY.xattr."
# squashfs has no other namespaces, so it can't hold ACLs.
NAMESPACES = ("user.", "security.", "trusted.")
# These describe the file system that the file lay on. In a lower layer, overlayfs would obey its own.
FOREIGN = ("user.overlay.", "trusted.overlay.", "security.selinux")
CAPABILITY = PREFIX + "security.capability"
# The id that a user without a range has where the store's files are mounted. squashfuse takes 0 for no id at all.
MOUNTING_USER = 1


def _with_root(headers: dict[str, str], root: int) -> dict[str, str]:
    """A file's capabilities hold in the user namespace of one root. Revision 3 names its id, and revision 2 means 0."""
    value = headers.get(CAPABILITY, "").encode(errors="surrogateescape")
    if (value[3:4], len(value)) not in ((b"\2", 20), (b"\3", 24)):
        return headers
    flags, sets = value[:3], value[4:20]
    value = flags + b"\3" + sets + root.to_bytes(4, "little") if root else flags + b"\2" + sets
    return headers | {CAPABILITY: value.decode(errors="surrogateescape")}


def kept(pax_headers: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a tar entry's headers that are attributes to keep, as Docker would have them."""
    names = (key.removeprefix(PREFIX) for key in pax_headers if key.startswith(PREFIX))
    wanted = (name for name in names if name.startswith(NAMESPACES) and not name.startswith(FOREIGN))
    return _with_root({PREFIX + name: pax_headers[PREFIX + name] for name in wanted}, 0)


def for_mounting(pax_headers: Mapping[str, str]) -> dict[str, str]:
    """Returns the attributes as a squashfs file has them.

    The kernel can't read capabilities whose root has no id where the file is mounted, and then refuses to copy that
    file up. So a user without a range could neither change nor move it.
    """
    return _with_root(kept(pax_headers), MOUNTING_USER)
