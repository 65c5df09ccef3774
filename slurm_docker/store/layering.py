"""Merges an image's layers into one tree, as a stream. Nothing is unpacked, so no path can lead anywhere."""

import os
import posixpath
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..common import programs, streams
from ..common.errors import SdockerError
from ..common.units import show_size

Member = tuple[tarfile.TarInfo, Iterable[bytes]]
# Gives a layer's members in OCI's form, each time from the start.
Source = Callable[[], Iterator[Member]]
WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"
OPAQUE_ATTRIBUTE = "SCHILY.xattr.user.overlay.opaque"
DAMAGED = "the image is damaged; save, copy or push it again"
COMPRESSION = ("--compressor=zstd", "--comp-extra=level=1")


class Limits(NamedTuple):
    size: int
    files: int


UNLIMITED = Limits(2**63, 2**63)


def _clean(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise SdockerError(f"a layer has the path {name[:200]!r}, which leads out of the image", DAMAGED)
    return "/".join(parts)


def special(name: str, kind: bytes, mode: int) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.type, info.mode = kind, mode
    return info


class Merge:
    """It reads the top layer first, and passes over what that hides. `is_base` says that nothing will lie below.

    Two things show only when it is too late: a file that comes twice in a layer, and a hard link to a file that a
    higher layer hides. Then `is_wrong` is set, and a second pass is right.
    """

    def __init__(self, layers: Sequence[Source], is_base: bool, limits: Limits) -> None:
        self.layers, self.is_base, self.limits = layers, is_base, limits
        self.is_wrong = False
        # By layer and position.
        self._superseded: set[tuple[int, int]] = set()
        # For a hidden file, the link that takes its content.
        self._rescued: dict[tuple[int, int], str] = {}

    def _begin(self) -> None:
        self.is_wrong, self._size, self._count = False, 0, 0
        # None for one that only its content has shown.
        self._directories: dict[str, tarfile.TarInfo | None] = {"": None}
        self._leaves: dict[str, tuple[int, int]] = {}
        self._opaque: set[str] = set()
        # Where each hidden file was last seen.
        self._hidden: dict[str, tuple[int, int]] = {}

    def _is_hidden(self, directory: str, layer: int) -> bool:
        """Whether a higher layer hides what is in it. If not, it exists from now on."""
        chain = [directory]
        while chain[-1]:
            chain.append(posixpath.dirname(chain[-1]))
        for path in reversed(chain):
            if path in self._leaves and self._leaves[path][0] == layer:
                raise SdockerError(f"a layer has files below {path[:200]!r}, which is no directory", DAMAGED)
            if path in self._leaves or path in self._opaque:
                return True
            self._directories.setdefault(path, None)
        return False

    def _count_in(self, info: tarfile.TarInfo) -> None:
        self._size, self._count = self._size + info.size, self._count + 1
        hint = "use a smaller one; the site's policy sets the limit"
        if self._size > self.limits.size:
            raise SdockerError(f"the image unpacks to more than {show_size(self.limits.size)}", hint)
        if self._count > self.limits.files:
            raise SdockerError(f"the image has more than {self.limits.files} files", hint)

    def _keeps_link(self, info: tarfile.TarInfo, layer: int) -> bool:
        target = _clean(info.linkname)
        place = self._hidden.get(target, (-1, -1))
        info.linkname = self._rescued.get(place, target) if place[0] == layer else target
        if self._leaves.get(info.linkname, (-1,))[0] == layer:
            return info.linkname != info.name
        self._rescued.setdefault(place, info.name)
        self.is_wrong = True
        return False

    def _keeps_leaf(self, info: tarfile.TarInfo, place: tuple[int, int]) -> bool:
        if place in self._superseded or (info.islnk() and not self._keeps_link(info, place[0])):
            return False
        earlier, self._leaves[info.name] = self._leaves.get(info.name), place
        if earlier:
            self._superseded.add(earlier)
            self.is_wrong = True
        return not earlier

    def _members(self, layer: int, deleted: list[str], emptied: list[str]) -> Iterator[Member]:
        last_directory, is_hidden = None, False
        for position, (info, content) in enumerate(self.layers[layer]()):
            self._count_in(info)
            info.name = _clean(info.name)
            directory, name = posixpath.split(info.name)
            if directory != last_directory:
                last_directory, is_hidden = directory, self._is_hidden(directory, layer)
            is_replaced = not info.isdir() and info.name in self._directories
            emptied += [info.name] * (is_replaced and not is_hidden)
            if is_hidden or is_replaced or self._leaves.get(info.name, (layer,))[0] != layer:
                self._hidden[info.name] = (layer, position)
                info.name = self._rescued.get((layer, position), "")
                if not info.name:
                    continue
            elif name.startswith(WHITEOUT):
                emptied += [directory] * (name == OPAQUE)
                deleted += [posixpath.join(directory, name[len(WHITEOUT) :])] * (name != OPAQUE)
                continue
            if info.isdir():
                self._directories[info.name] = self._directories.get(info.name) or info
            elif self._keeps_leaf(info, (layer, position)):
                yield info, content

    def members(self) -> Iterator[Member]:
        """In overlayfs's form. Directories come last, as only then is it known which of them are opaque."""
        self._begin()
        for layer in reversed(range(len(self.layers))):
            deleted: list[str] = []
            emptied: list[str] = []
            yield from self._members(layer, deleted, emptied)
            self._opaque.update(emptied, filter(self._directories.__contains__, deleted))
            for path in dict.fromkeys(deleted):
                if path not in self._directories and path not in self._leaves:
                    self._leaves[path] = (layer, -1)
                    if not self.is_base:
                        yield special(path, tarfile.CHRTYPE, 0), ()
        for path, info in self._directories.items():
            if path and path not in self._leaves:
                yield info or special(path, tarfile.DIRTYPE, 0o755), ()

    def archive(self, keeps: Callable[[tarfile.TarInfo], bool] = lambda _: True) -> Iterator[bytes]:
        for info, content in self.members():
            is_opaque = not self.is_base and info.isdir() and info.name in self._opaque
            info.pax_headers = {OPAQUE_ATTRIBUTE: "y"} if is_opaque else {}
            info.uname, info.gname, info.mtime = "", "", max(0, int(info.mtime))
            info.type, info.size = (tarfile.REGTYPE, info.size) if info.isreg() else (info.type, 0)
            if keeps(info):
                yield from streams.entry(info, content)
        yield streams.TAR_END

    def run(self, consume: Callable[[], object]) -> None:
        """`consume` reads `archive`, and is called again if that was wrong."""
        for _ in range(2):
            consume()
            if not self.is_wrong:
                return
        raise SdockerError("a layer has a hard link to a file that it lacks", DAMAGED)


def pack(path: str, archive: Iterable[bytes], jobs: int) -> None:
    with open(path, "ab") as file:
        argv = ["tar2sqfs", "--quiet", "--force", *COMPRESSION, f"--num-jobs={jobs}", f"/proc/self/fd/{file.fileno()}"]
        try:
            for _ in programs.output(argv, DAMAGED, streams.gathered(archive), pass_fds=[file.fileno()]):
                pass
        except SdockerError as error:
            # It calls a full disk an I/O error. Our own write gets the real cause.
            if error.message.startswith("tar2sqfs failed"):
                file.write(bytes(2**20))
                os.fsync(file.fileno())
            raise


def of_squashfs(path: str, fds: Sequence[int] = ()) -> Iterator[Member]:
    """Its members in OCI's form."""
    archive = programs.output(["sqfs2tar", path], f"is {path} whole? Copy or make it again", pass_fds=fds)
    for info, content in streams.entries(archive):
        is_opaque, info.pax_headers = OPAQUE_ATTRIBUTE in info.pax_headers, {}
        if info.ischr() and (info.devmajor, info.devminor) == (0, 0):
            directory, name = posixpath.split(info.name)
            info = special(posixpath.join(directory, WHITEOUT + name), tarfile.REGTYPE, 0o644)
        yield info, content
        if is_opaque:
            yield special(f"{info.name}/{OPAQUE}", tarfile.REGTYPE, 0o644), ()


def of_file(path: str, fds: Sequence[int] = ()) -> Source:
    return lambda: of_squashfs(path, fds)
