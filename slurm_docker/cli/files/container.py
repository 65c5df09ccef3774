"""A container's files, read and written by the user's own programs through a handle from the keeper."""

import contextlib
import errno
import itertools
import os
import posixpath
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from ...common import programs, streams, syscalls
from ...common.errors import NotFound, SdockerError
from ...images import attributes, layering, squashfs, tree
from ...images.layering import Member
from ...keeper.client import Keeper
from ...wire import operations as op
from . import traces

MAX_LINKS = 40
ATTRIBUTES = ("--xattrs", "--xattrs-include=*", "--xattrs-exclude=*.overlay.*", "--xattrs-exclude=system.*")
# Sockets, which no archive can hold, and a file that grows.
HARMLESS = ("--warning=no-file-ignored", "--warning=no-file-changed")
TAR = ("tar", "--create", "--numeric-owner", "--format=pax", *ATTRIBUTES, *HARMLESS)


def _has(top: str, name: str) -> bool:
    """Whether there is a file or a link of that name, with no link on the way to it."""
    *parents, last = itertools.accumulate(name.split("/"), os.path.join, initial=top)
    if any(map(os.path.islink, parents[1:])):
        return False
    return os.path.islink(last) or os.path.isfile(last)


class ContainerFiles:
    """They stay until this process ends or calls `close`, and with `pauses` the container stands still until then."""

    def __init__(self, container: str, purpose: Literal["copy", "read", "save"], pauses: bool = False) -> None:
        self.container = container
        self._keeper = Keeper(need="step" if purpose == "save" else "any")
        self.opened = self._keeper.hold(op.OpenFiles(container, purpose, pauses))
        self._root, self._image, self._users, *self._parts = self._keeper.handles
        self.top = f"/proc/self/fd/{self._root}"
        # Whether a file that has gone or shrunk is passed over, and the names of those that were then read.
        self.skips_missing = False
        self.read_names: set[str] = set()

    def close(self) -> None:
        self._keeper.connection.close()

    def become_root(self) -> None:
        """Becomes root of the user's own ids, so that no mode keeps a file closed."""
        syscalls.enter_namespace(self._users, syscalls.USER_NAMESPACE)
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)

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
        words = ["."] if names is None else ["--no-recursion", "--null", "--files-from=-"]
        given = (b"./" + name + b"\0" for name in names or ())
        options: dict[str, Any] = {"pass_fds": [root], "preexec_fn": self.become_root}
        # tar fills up a file that shrinks while it is read, and then ends with 1.
        hint = "if the container is changing that file, stop it first"
        if self.skips_missing:
            words.insert(0, "--ignore-failed-read")
        argv = [*TAR, f"--directory=/proc/self/fd/{root}", *words]
        for info, content in streams.entries(programs.output(argv, hint, given, **options)):
            if self.skips_missing:
                self.read_names.add(info.name)
            yield info, content

    def _without_traces(self, names: Iterable[bytes] | None) -> Iterator[Member]:
        image = f"/proc/self/fd/{self._image}"
        left_out: list[str] = []
        members = traces.with_modes(self._read(self._root, names), self.opened.modes)
        yield from traces.removed(members, self.opened.traces, image, left_out)
        replaced = [os.fsencode(name) for name in left_out if _has(image, name)]
        if names is None and replaced:
            yield from self._read(self._image, replaced)

    def members(self, names: Iterable[bytes] | None = None) -> Iterator[Member]:
        """Yields the files of these names, or else all, without sdocker's own traces."""
        return self._with_images_owners(self._without_traces(names))

    def _listed(self) -> list[bytes]:
        return b"".join(Keeper().download(op.ListChanges(self.container))).split(b"\0")[:-1]

    def differences(self) -> list[tuple[str, str]]:
        """Returns each path that differs from the image's, with Docker's letter for it: A, C or D."""
        listed = {os.fsdecode(entry[1:]): entry[:1] for entry in self._listed()}
        ours = {path for path in listed if path in self.opened.traces and listed[path] != op.DELETED}
        ours -= {info.name for info, _ in self._without_traces(map(os.fsencode, sorted(ours)))}
        # A directory is listed as soon as anything in it has changed, so for those only their content counts.
        leaves = listed.keys() - ours - {*map(posixpath.dirname, listed)}
        self.become_root()
        image, found = f"/proc/self/fd/{self._image}", {}
        for path in {each for leaf in leaves for each in itertools.accumulate(leaf.split("/"), posixpath.join)}:
            is_known = os.path.lexists(f"{image}/{path}")
            found[path] = "D" if listed[path] == op.DELETED else "C" if is_known else "A"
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
            kind, path = entry[:1], entry[1:].decode(errors="surrogateescape")
            if kind == op.DELETED:
                yield layering.whiteout(path)
            elif kind == op.REPLACED and path not in self.opened.traces:
                yield layering.opaque_mark(path)
        yield from self.members([entry[1:] for entry in listed if entry[:1] != op.DELETED])

    def resolve(self, path: str, follows: bool) -> str:
        """A path that leads there from this process. An absolute link means the container's root, and not ours."""
        done, waiting, links = "/", path.split("/"), 0
        while waiting:
            step = posixpath.normpath(posixpath.join(done, waiting.pop(0)))
            if step == "/" or not (os.path.islink(self.top + step) and (follows or waiting)):
                done = step
                continue
            if (links := links + 1) > MAX_LINKS:
                raise SdockerError(f"{self.container}:{path}: {os.strerror(errno.ELOOP)}")
            text = os.readlink(self.top + step)
            done, waiting = "/" if text.startswith("/") else done, [*text.split("/"), *waiting]
        return self.top + done

    def source(self, path: str, follows: bool) -> str:
        if not os.path.lexists(found := self.resolve(path, follows)):
            raise NotFound(f"Could not find the file {path} in container {self.container}", "check the path")
        return found

    def run(self, argv: Sequence[str]) -> None:
        done = subprocess.run(argv, stderr=subprocess.PIPE, text=True, pass_fds=[self._root], check=False)
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0].replace(self.top, f"{self.container}:")
            raise SdockerError(cause or f"{argv[0]} ended with status {done.returncode}", "check both paths")
