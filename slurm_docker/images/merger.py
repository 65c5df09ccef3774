"""Merges an image's layers into one tar stream. Nothing is unpacked, so no path can lead anywhere.

It reads the top layer first, and writes each file that the higher layers don't hide as it comes by. For nearly all
images that is the result. But a later entry may replace a file, and a hard link may need a hidden file's content. So
the finished tree is compared with what was written, and if they differ, the layers are read a second time.
"""

import contextlib
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..common import streams
from ..common.errors import SdockerError
from ..common.units import show_size
from . import attributes, tree
from .tree import DAMAGED, Directory, Inode, Metadata

Member = tuple[tarfile.TarInfo, Iterable[bytes]]
# Gives a layer's members in OCI's form, each time from the start.
Source = Callable[[], Iterator[Member]]


@dataclass
class Budget:
    """How much an image may unpack to, and how much of that has been read."""

    max_size: int = 2**63
    max_files: int = 2**63
    size: int = 0
    files: int = 0

    def count(self, info: tarfile.TarInfo) -> None:
        self.size += info.size
        self.files += 1
        hint = "use a smaller one; the site's policy sets the limit"
        if self.size > self.max_size:
            raise SdockerError(f"the image unpacks to more than {show_size(self.max_size)}", hint)
        if self.files > self.max_files:
            raise SdockerError(f"the image has more than {self.max_files} files", hint)


class _WrongGuess(Exception):
    """The first pass has written something else than the tree has."""


def header(path: str, kind: bytes, metadata: Metadata, pax_headers: Mapping[str, str] = {}) -> tarfile.TarInfo:
    info = tarfile.TarInfo(path)
    info.type = kind
    info.mode, info.uid, info.gid, info.mtime = metadata
    info.pax_headers = attributes.kept(pax_headers)
    return info


def _renamed(given: tarfile.TarInfo, path: str, inode: Inode) -> tarfile.TarInfo:
    """Returns a plain header for an entry, whatever dialect of tar it came in."""
    if not (given.isreg() or given.issym() or given.isdev()):
        raise SdockerError(f"a layer has {path[:200]!r} with the unknown type {given.type!r}", DAMAGED)
    info = header(path, tarfile.REGTYPE if given.isreg() else given.type, inode.metadata, given.pax_headers)
    info.size = given.size if given.isreg() else 0
    info.linkname = inode.target or ""
    info.devmajor, info.devminor = given.devmajor, given.devminor
    return info


class Merge:
    """`layers` has the lowest first. `below` gives the tree that the result will lie on, which by default is empty."""

    def __init__(
        self, layers: Sequence[Source], below: Callable[[], Directory] = Directory, budget: Budget | None = None
    ) -> None:
        self._layers = layers
        self._below = below
        self._budget = budget or Budget()
        self._root = Directory()
        # For each layer, the inode that each entry made, if it made one.
        self._made: list[list[Inode | None]] = []
        # The path under which each inode's content is written. Its other paths become hard links.
        self._paths: dict[Inode, str] = {}

    def _first_pass(self) -> Iterator[Member]:
        is_hopeful = True
        for source in reversed(self._layers):
            layer = tree.Layer()
            self._made.append([])
            for info, content in source():
                self._budget.count(info)
                new = layer.add(info)
                self._made[-1].append(new[1] if new else None)
                is_hopeful = is_hopeful and not layer.has_changed_its_mind
                if new and is_hopeful and not tree.hides(self._root, new[0]):
                    path, inode = new
                    self._paths[inode] = path
                    yield _renamed(info, path, inode), content
            tree.put_below(self._root, layer.root)
        if tree.has_marks(self._root):
            tree.settle_marks(self._root, self._below())
        needed = (node for _, node in tree.walk(self._root) if isinstance(node, Inode))
        if not is_hopeful or not all(inode in self._paths for inode in needed):
            raise _WrongGuess
        yield from self._without_content()

    def _second_pass(self) -> Iterator[Member]:
        self._paths = {node: path for path, node in tree.walk(self._root) if isinstance(node, Inode)}
        for source, inodes in zip(reversed(self._layers), self._made, strict=True):
            for (info, content), inode in zip(source(), inodes, strict=True):
                if inode in self._paths:
                    yield _renamed(info, self._paths[inode], inode), content
        yield from self._without_content()

    def _without_content(self) -> Iterator[Member]:
        """Hard links, whiteouts and directories. A directory comes last, as its mode may forbid writing into it."""
        directories = []
        for path, node in tree.walk(self._root):
            if node is None:
                yield header(path, tarfile.CHRTYPE, Metadata(mode=0)), ()
            elif isinstance(node, Directory):
                directories.append(header(path, tarfile.DIRTYPE, node.metadata, node.attributes))
            elif self._paths[node] != path:
                link = header(path, tarfile.LNKTYPE, node.metadata)
                link.linkname = self._paths[node]
                yield link, ()
        for info in reversed(directories):
            yield info, ()

    def run(self, consume: Callable[[Iterator[Member]], object]) -> None:
        """`consume` gets the members in overlayfs's form. If it is called a second time, it must start afresh."""
        with contextlib.suppress(_WrongGuess):
            consume(self._first_pass())
            return
        consume(self._second_pass())


def whiteout(path: str) -> Member:
    """Returns the member of an OCI layer that removes this path."""
    directory, slash, name = path.rpartition("/")
    return streams.header(directory + slash + tree.WHITEOUT + name, 0), ()


def opaque_mark(directory: str) -> Member:
    """Returns the member of an OCI layer that empties this directory."""
    return streams.header(f"{directory}/{tree.OPAQUE}", 0), ()


def for_docker(members: Iterable[Member]) -> Iterator[Member]:
    """Repeats a file's capabilities on its hard links. Docker sets the owner again for each, which clears them."""
    capabilities = {}
    for info, content in members:
        if attributes.CAPABILITY in info.pax_headers:
            capabilities[info.name] = info.pax_headers[attributes.CAPABILITY]
        elif info.islnk() and info.linkname in capabilities:
            info.pax_headers = {attributes.CAPABILITY: capabilities[info.linkname]}
        yield info, content
