"""The names and metadata of a layer, or of a stack of layers, in memory. No file's content is here.

A layer means what it does to Docker's overlay2 driver, which unpacks each into an empty directory. So a later entry
replaces an earlier one, a path follows only the links of its own layer, and a missing parent is root's, with mode 755.
"""

import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..common.errors import SdockerError
from . import attributes

DAMAGED = "the image is damaged; save, copy or push it again"
WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
MAX_LINKS = 40


class Metadata(NamedTuple):
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: int = 0

    @staticmethod
    def of(info: tarfile.TarInfo) -> "Metadata":
        return Metadata(info.mode & 0o7777, info.uid, info.gid, max(0, int(info.mtime)))


@dataclass(eq=False, slots=True)
class Inode:
    """Anything but a directory. Hard links share one."""

    metadata: Metadata
    # The text of a symbolic link.
    target: str | None = None


@dataclass(eq=False, slots=True)
class Directory:
    metadata: Metadata = field(default_factory=Metadata)
    attributes: dict[str, str] = field(default_factory=dict)
    # None is a whiteout: it removes that name from the layers below.
    children: "dict[str, Directory | Inode | None]" = field(default_factory=dict)
    # It hides all that the layers below have in it.
    is_opaque: bool = False


Node = Directory | Inode | None


def _split(path: str) -> tuple[str, str]:
    """Returns the directory and the name. As in Docker, `..` can't lead out of the root."""
    return posixpath.split(posixpath.normpath("/" + path.lstrip("/")))


def _is_whiteout(info: tarfile.TarInfo) -> bool:
    return info.ischr() and (info.devmajor, info.devminor) == (0, 0)


class Layer:
    """Builds one layer's tree from its entries."""

    def __init__(self) -> None:
        self.root = Directory()
        # Whether an entry has taken the place of an earlier one, or changed its metadata.
        self.has_changed_its_mind = False

    def _directory(self, path: str) -> tuple[Directory, list[str]]:
        """Finds or makes a directory. Returns it with its real path."""
        chain = [self.root]
        names: list[str] = []
        waiting = path.split("/")[::-1]
        links = 0
        while waiting:
            name = waiting.pop()
            if name == ".." and names:
                chain.pop()
                names.pop()
            if name in ("", ".", ".."):
                continue
            node = chain[-1].children.get(name)
            if node is None:
                node = Directory(is_opaque=name in chain[-1].children)
                chain[-1].children[name] = node
            if isinstance(node, Directory):
                chain.append(node)
                names.append(name)
                continue
            links += 1
            if node.target is None or links > MAX_LINKS:
                raise SdockerError(f"a layer has files below {path[:200]!r}, which is no directory", DAMAGED)
            if node.target.startswith("/"):
                del chain[1:], names[:]
            waiting += node.target.split("/")[::-1]
        return chain[-1], names

    def _linked(self, info: tarfile.TarInfo) -> Inode:
        directory, name = _split(info.linkname)
        inode = self._directory(directory)[0].children.get(name)
        if not isinstance(inode, Inode):
            raise SdockerError(f"a layer has a hard link to {info.linkname[:200]!r}, which it lacks", DAMAGED)
        if inode.target is None and inode.metadata != Metadata.of(info):
            inode.metadata = Metadata.of(info)
            self.has_changed_its_mind = True
        return inode

    def _add_mark(self, parent: Directory, name: str) -> None:
        if name == OPAQUE:
            # overlayfs takes no notice of this mark on a layer's root.
            parent.is_opaque = parent is not self.root
        elif name != WHITEOUT:
            # A whiteout is about the layers below, so it leaves this layer's own entry alone.
            own = parent.children.setdefault(name.removeprefix(WHITEOUT), None)
            if isinstance(own, Directory):
                own.is_opaque = True

    def add(self, info: tarfile.TarInfo) -> tuple[str, Inode] | None:
        """Returns the real path and the inode, if the entry makes a new one."""
        directory, name = _split(info.name)
        if not name:
            return None
        parent, names = self._directory(directory)
        if name.startswith(WHITEOUT):
            self._add_mark(parent, name)
            return None
        earlier = parent.children.get(name)
        node: Node = None
        if info.isdir():
            node = earlier if isinstance(earlier, Directory) else Directory()
            node.metadata = Metadata.of(info)
            node.attributes |= attributes.kept(info.pax_headers)
        elif info.islnk():
            node = self._linked(info)
        elif not _is_whiteout(info):
            node = Inode(Metadata.of(info), info.linkname if info.issym() else None)
        parent.children[name] = node
        if earlier is not None and earlier is not node:
            self.has_changed_its_mind = True
        if isinstance(node, Inode) and not info.islnk():
            return "/".join([*names, name]), node
        return None


def put_below(stack: Directory, layer: Directory) -> None:
    """Adds to `stack` what shows through it of a lower layer."""
    pairs = [(stack, layer)]
    while pairs:
        upper, lower = pairs.pop()
        if upper.is_opaque:
            continue
        upper.is_opaque = lower.is_opaque
        for name, node in lower.children.items():
            above = upper.children.setdefault(name, node)
            if above is node or not isinstance(above, Directory):
                continue
            if isinstance(node, Directory):
                pairs.append((above, node))
            else:
                above.is_opaque = True


def hides(stack: Directory, path: str) -> bool:
    """Whether a lower layer's file at this path would not show through `stack`."""
    directory = stack
    for name in path.split("/"):
        if directory.is_opaque:
            return True
        if name not in directory.children:
            return False
        node = directory.children[name]
        if not isinstance(node, Directory):
            return True
        directory = node
    return True


def find(root: Directory, path: str) -> Node:
    """Follows no link."""
    node: Node = root
    for name in path.split("/"):
        node = node.children.get(name) if isinstance(node, Directory) else None
    return node


def walk(root: Directory) -> Iterator[tuple[str, Node]]:
    """Yields every path with its node, and a directory before what is in it."""
    waiting = [("", root)]
    while waiting:
        prefix, directory = waiting.pop()
        for name, node in directory.children.items():
            yield prefix + name, node
            if isinstance(node, Directory):
                waiting.append((f"{prefix}{name}/", node))


def has_marks(root: Directory) -> bool:
    return any(node is None or (isinstance(node, Directory) and node.is_opaque) for _, node in walk(root))


def settle_marks(root: Directory, below: Directory) -> None:
    """Leaves `root` with no opaque directory, and with one whiteout for each name that it removes from `below`.

    overlayfs lists a whiteout as a broken entry if no other layer has its directory, so a needless one does harm.
    """
    waiting = [(root, below, False)]
    while waiting:
        upper, lower, is_emptied = waiting.pop()
        is_emptied = is_emptied or upper.is_opaque
        upper.is_opaque = False
        if is_emptied:
            upper.children = dict.fromkeys(lower.children) | upper.children
        for name, node in [*upper.children.items()]:
            covered = lower.children.get(name)
            if node is None and covered is None:
                del upper.children[name]
            elif isinstance(node, Directory):
                waiting.append((node, covered if isinstance(covered, Directory) else Directory(), is_emptied))
