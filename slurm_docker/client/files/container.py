"""A container's files, read and written by the user's own programs through a handle from sdockerd."""

import contextlib
import errno
import os
import posixpath
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from ...common import programs, streams
from ...common.errors import NotFound, SdockerError
from ...privileged import syscalls
from ...store import attributes
from ...store.layering import Member
from ...wire import operations as op
from ...wire import protocol
from ..site import Site
from . import pause
from .squashfs import is_left_by_mounts

MAX_LINKS = 40
ATTRIBUTES = ("--xattrs", "--xattrs-include=*", "--xattrs-exclude=*.overlay.*", "--xattrs-exclude=system.*")
# Sockets, which no archive can hold, and a file that grows.
HARMLESS = ("--warning=no-file-ignored", "--warning=no-file-changed")
TAR = ("tar", "--create", "--numeric-owner", "--format=pax", *ATTRIBUTES, *HARMLESS)


class ContainerFiles:
    def __init__(self, container: str, purpose: Literal["copy", "commit", "export", "save"]) -> None:
        node = Site()
        self.container, self.purpose = container, purpose
        self.is_open = node.ask(op.OpenFiles(container, purpose))
        self._handles = node.handles
        self.top = f"/proc/self/fd/{self._handles[0]}" if self.is_open else ""
        # Then the caller's own files show as root's.
        self.has_namespace = len(self._handles) > 1

    def become_root(self) -> None:
        """Of the user's own ids, so that no mode keeps a file closed."""
        if self.has_namespace:
            syscalls.enter_namespace(self._handles[1], syscalls.USER_NAMESPACE)
            os.setresgid(0, 0, 0)
            os.setresuid(0, 0, 0)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return pause.paused(self._handles[0], self.become_root) if self.is_open else contextlib.nullcontext()

    def archive(self, words: Sequence[str] = (".",), names: Iterable[bytes] = ()) -> Iterator[bytes]:
        """As tar writes it with these words, and these names on its stdin."""
        if not self.is_open:
            yield from Site().download(op.ExportContainer(self.container))
            return
        options: dict[str, Any] = {"pass_fds": self._handles[:1], "preexec_fn": self.become_root}
        # tar fills up a file that shrinks while it is read, and then ends with 1.
        hint = "if the container is changing that file, stop it first"
        chunks = programs.output([*TAR, f"--directory={self.top}", *words], hint, names, **options)
        # The last one has the archive's end, at which a reader may stop.
        last = b""
        for chunk in chunks:
            yield from filter(None, [last])
            last = chunk
        if self.purpose != "save":
            # It is refused if the files have been removed meanwhile, as when a container with --rm has ended.
            protocol.close_all(ContainerFiles(self.container, "copy")._handles)
        yield last

    def members(self, words: Sequence[str] = (".",), names: Iterable[bytes] = ()) -> Iterator[Member]:
        """With the caller's files as root's, and without what mounts have left."""
        for info, content in streams.entries(self.archive(words, names)):
            if not self.has_namespace and info.uid == os.getuid():
                info.uid = info.gid = 0
            info.pax_headers = attributes.kept(info.pax_headers)
            if not is_left_by_mounts(info):
                yield info, content

    def all_below(self, directories: Sequence[bytes]) -> Iterator[bytes]:
        """Yields these directories' names, and those of all that is in them."""
        for start in range(0, len(directories), 100):
            argv = ["find", *(f"{self.top}/{os.fsdecode(name)}" for name in directories[start : start + 100])]
            options: dict[str, Any] = {"pass_fds": self._handles[:1], "preexec_fn": self.become_root}
            found = b"".join(programs.output([*argv, "-print0"], "try again", **options))
            yield from (path[len(self.top) + 1 :] for path in found.split(b"\0")[:-1])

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
        done = subprocess.run(argv, stderr=subprocess.PIPE, text=True, pass_fds=self._handles[:1], check=False)
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0].replace(self.top, f"{self.container}:")
            raise SdockerError(cause or f"{argv[0]} ended with status {done.returncode}", "check both paths")
