"""Which of a file's extended attributes belong to an image."""

from collections.abc import Mapping

PREFIX = "SCHILY.xattr."
# squashfs has no other namespaces, so it can't hold ACLs.
NAMESPACES = ("user.", "security.", "trusted.")
# These describe the file system that the file lay on. In a lower layer, overlayfs would obey its own.
FOREIGN = ("user.overlay.", "trusted.overlay.", "security.selinux")


def kept(pax_headers: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a tar entry's headers that are attributes to keep."""
    names = (key.removeprefix(PREFIX) for key in pax_headers if key.startswith(PREFIX))
    wanted = (name for name in names if name.startswith(NAMESPACES) and not name.startswith(FOREIGN))
    return {PREFIX + name: pax_headers[PREFIX + name] for name in wanted}
