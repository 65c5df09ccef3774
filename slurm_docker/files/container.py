"""A container's files, read and written through a handle from the keeper."""

import contextlib
import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from ..common import streams
from ..images import attributes, merger, squashfs, tree
from ..images.merger import Member
from ..keeper.client import Keeper
from ..wire import operations as op
from ..wire import protocol
from . import confined, traces
from .trees import Tree


def _has(top: str, name: str) -> bool:
    """Whether there is a file or a link of that name, with no link on the way to it."""
    *parents, last = itertools.accumulate(name.split("/"), os.path.join, initial=top)
    if any(map(os.path.islink, parents[1:])):
        return False
    return os.path.islink(last) or os.path.isfile(last)


class ContainerFiles:
    """Holds a container's files open until `close` or this process's end. With `pauses` it stands still meanwhile."""

    def __init__(self, container: str, purpose: Literal["copy", "read", "save"], pauses: bool = False) -> None:
        self.container = container
        self._keeper = Keeper(need="step" if purpose == "save" else "any")
        self.opened = self._keeper.hold(op.OpenFiles(container, purpose, pauses))
        root, self._image, users, *self._parts = self._keeper.handles
        self.tree = Tree(root, users)
        # Whether a file that has gone or shrunk is passed over, and the names of those that were then read.
        self.skips_missing = False
        self.read_names: set[str] = set()

    def close(self) -> None:
        protocol.close_all(self._keeper.handles)
        self._keeper.connection.close()

    def _with_images_owners(self, members: Iterable[Member]) -> Iterator[Member]:
        """Where all files seem to be the caller's, the image's get their owners back, and new ones are its user's."""
        acting = self.opened.acting
        paths = [f"/proc/{os.getpid()}/fd/{part}" for part in reversed(self._parts)]
        before = squashfs.listing(paths) if acting else tree.Directory()
        for info, content in members:
            if acting and info.uid == 0:
                node = tree.find(before, info.name)
                info.uid, info.gid = (node.metadata.uid, node.metadata.gid) if node else acting
            info.pax_headers = attributes.kept(info.pax_headers)
            yield info, content

    def _read(self, root: int, names: Iterable[bytes] | None) -> Iterator[Member]:
        tree = self.tree._replace(root=root)
        archive = tree.pack("/", ".")[1] if names is None else tree.pack_listed(names, self.skips_missing)
        for info, content in streams.entries(archive):
            if self.skips_missing:
                self.read_names.add(info.name)
            yield info, content

    def _without_traces(self, names: Iterable[bytes] | None) -> Iterator[Member]:
        image = f"/proc/self/fd/{self._image}"
        left_out: list[str] = []
        members = traces.with_modes(self._read(self.tree.root, names), self.opened.modes)
        yield from traces.removed(members, self.opened.traces, image, left_out)
        replaced = [os.fsencode(name) for name in left_out if _has(image, name)]
        if names is None and replaced:
            yield from self._read(self._image, replaced)

    def members(self, names: Iterable[bytes] | None = None) -> Iterator[Member]:
        """Yields the files of these names, or else all, without sdocker's own traces."""
        return self._with_images_owners(self._without_traces(names))

    def exported(self) -> Iterator[bytes]:
        return streams.archive(merger.for_docker(self.members()))

    def _listed(self) -> list[bytes]:
        return b"".join(Keeper().download(op.ListChanges(self.container))).split(b"\0")[:-1]

    def differences(self) -> list[tuple[str, str]]:
        """Returns each path that differs from the image's, with Docker's letter for it: A, C or D.

        This process then stays in the user namespace.
        """
        listed = {os.fsdecode(entry[1:]): entry[:1] for entry in self._listed()}
        ours = {path for path in listed if path in self.opened.traces and listed[path] != op.DELETED}
        ours -= {info.name for info, _ in self._without_traces(map(os.fsencode, sorted(ours)))}
        # A directory is listed as soon as anything in it has changed, so for those only their content counts.
        leaves = listed.keys() - ours - {*map(posixpath.dirname, listed)}
        confined.become_root(self.tree.users)
        image = f"/proc/self/fd/{self._image}"
        found = {}
        for path in {each for leaf in leaves for each in itertools.accumulate(leaf.split("/"), posixpath.join)}:
            is_known = os.path.lexists(f"{image}/{path}")
            if listed[path] == op.DELETED:
                found[path] = "D"
            else:
                found[path] = "C" if is_known else "A"
            if listed[path] == op.REPLACED and is_known and not os.path.islink(f"{image}/{path}"):
                with contextlib.suppress(NotADirectoryError):
                    hidden = {f"{path}/{name}" for name in os.listdir(f"{image}/{path}")}
                    found |= dict.fromkeys(hidden - listed.keys(), "D")
        return [(found[path], path) for path in sorted(found)]

    def changes(self) -> Iterator[Member]:
        """Yields what the container has changed, as a layer."""
        return self.layer(self._listed())

    def images_members(self, names: Iterable[str]) -> Iterator[Member]:
        """Yields the files and links of these names that the image has."""
        if present := [os.fsencode(name) for name in names if _has(f"/proc/self/fd/{self._image}", name)]:
            yield from self._with_images_owners(self._read(self._image, present))

    def layer(self, listed: Sequence[bytes]) -> Iterator[Member]:
        """Yields a layer of these changes, each a letter and a path."""
        for entry in listed:
            kind = entry[:1]
            path = entry[1:].decode(errors="surrogateescape")
            if kind == op.DELETED:
                yield merger.whiteout(path)
            elif kind == op.REPLACED and path not in self.opened.traces:
                yield merger.opaque_mark(path)
        yield from self.members([entry[1:] for entry in listed if entry[:1] != op.DELETED])
