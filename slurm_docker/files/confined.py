"""Reads and writes tar streams in a worker that can reach only one tree of files, such as a container's.

A command in the container may swap any directory for a link at any moment. So no path is checked and then used.
The worker makes the tree its root, after which the kernel keeps every link and every `..` inside. That leaves the
links of /proc, which lead wherever their process can see. So each directory is opened by a call that refuses those,
and the last part of a path is never followed.

The tree's own programs, modules and libraries must not be loaded. So nothing here looks up an account, and once the
root has changed, nothing can be imported.
"""

import contextlib
import errno
import json
import os
import posixpath
import shutil
import stat
import sys
import tarfile
import time
from collections.abc import Iterable, Iterator

from ..common import streams, syscalls
from ..common.errors import NotFound, SdockerError
from ..images import attributes

Member = tuple[tarfile.TarInfo, Iterable[bytes]]
# Each kind of file, with its type in an archive, and its bits in a mode of Go's, which Docker's clients read.
KINDS = {
    stat.S_IFREG: (tarfile.REGTYPE, 0),
    stat.S_IFDIR: (tarfile.DIRTYPE, 1 << 31),
    stat.S_IFLNK: (tarfile.SYMTYPE, 1 << 27),
    stat.S_IFIFO: (tarfile.FIFOTYPE, 1 << 25),
    stat.S_IFBLK: (tarfile.BLKTYPE, 1 << 26),
    stat.S_IFCHR: (tarfile.CHRTYPE, 1 << 26 | 1 << 21),
    stat.S_IFSOCK: (b"", 1 << 24),
}
GO_SPECIAL_BITS = {stat.S_ISUID: 1 << 23, stat.S_ISGID: 1 << 22, stat.S_ISVTX: 1 << 20}
KERNELS_DIRECTORIES = ("/dev", "/proc", "/sys")
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
OPENING = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def become_root(users: int) -> None:
    """Becomes root of the user's own ids, so that no mode keeps a file closed."""
    syscalls.enter_namespace(users, syscalls.USER_NAMESPACE)
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def _confine(root: int, users: int) -> None:
    sys.meta_path.clear()
    become_root(users)
    os.fchdir(root)
    os.chroot(".")
    os.close(root)
    os.close(users)


def _enter(directory: str) -> None:
    """Makes it the current directory. Every file is then named by the last part of its path."""
    fd = syscalls.open_directory(directory)
    os.fchdir(fd)
    os.close(fd)


def _failure(verb: str, path: str, error: OSError) -> SdockerError:
    return SdockerError(f"can't {verb} {path}: {error.strerror}", "check both paths")


def _located(path: str, follows: bool) -> tuple[str, os.stat_result]:
    """Returns the path without links. A last one stays, unless it is to be followed or a slash comes after it."""
    directory, name = posixpath.split(f"/{path.lstrip('/')}")
    try:
        is_directory = name in ("", ".", "..")
        if follows or is_directory:
            directory, name = posixpath.split(os.path.realpath(posixpath.join(directory, name)))
        _enter(directory := os.path.realpath(directory))
        status = os.lstat(name or ".")
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"Could not find the file {path}", "check the path") from None
    except OSError as error:
        raise _failure("read", path, error) from None
    if is_directory and not stat.S_ISDIR(status.st_mode):
        raise SdockerError(f"{path}: not a directory", "leave out the slash at its end")
    return posixpath.join(directory, name), status


def _description(path: str, found: str, status: os.stat_result) -> bytes:
    special = sum(theirs for ours, theirs in GO_SPECIAL_BITS.items() if status.st_mode & ours)
    described = {
        "name": posixpath.basename(path.rstrip("/")) or "/",
        "size": status.st_size,
        "mode": KINDS[stat.S_IFMT(status.st_mode)][1] | special | status.st_mode & 0o777,
        "mtime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(status.st_mtime)),
        "linkTarget": os.path.realpath(found) if stat.S_ISLNK(status.st_mode) else "",
    }
    return json.dumps(described).encode() + b"\n"


class _Reader:
    def __init__(self, skips_missing: bool) -> None:
        self._skips_missing = skips_missing
        self._first_names: dict[tuple[int, int], str] = {}

    def _content(self, fd: int, size: int, path: str) -> Iterator[bytes]:
        while size:
            chunk = os.read(fd, min(size, streams.CHUNK))
            if not (chunk or self._skips_missing):
                raise SdockerError(f"{path} shrank while it was read", "stop the container first")
            chunk = chunk or bytes(min(size, streams.CHUNK))
            size -= len(chunk)
            yield chunk

    def _header(self, name: str, last: str, status: os.stat_result) -> tarfile.TarInfo:
        info = streams.header(name, 0, status.st_uid, status.st_gid)
        info.type = KINDS[stat.S_IFMT(status.st_mode)][0]
        info.mode = stat.S_IMODE(status.st_mode)
        info.mtime = int(status.st_mtime)
        if info.issym():
            info.linkname = os.readlink(last)
        elif info.isdev():
            info.devmajor, info.devminor = os.major(status.st_rdev), os.minor(status.st_rdev)
        elif info.isreg():
            inode = (status.st_dev, status.st_ino)
            first = self._first_names.setdefault(inode, name) if status.st_nlink > 1 else name
            if first == name:
                info.size = status.st_size
            else:
                info.type = tarfile.LNKTYPE
                info.linkname = first
        return info

    def _one(self, path: str, name: str, inside: list[str] | None) -> Iterator[Member]:
        """Adds the names in a directory to `inside`. Sockets are left out, since no archive can hold them."""
        directory, last = posixpath.split(path)
        _enter(directory)
        status = os.lstat(last or ".")
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            if not stat.S_ISSOCK(status.st_mode):
                yield self._header(name, last, status), ()
            return
        fd = os.open(last or ".", os.O_RDONLY | OPENING)
        try:
            info = self._header(name, last, os.fstat(fd))
            info.pax_headers = _attributes(fd)
            if info.isdir() and inside is not None:
                inside += os.listdir(fd)
            yield info, self._content(fd, info.size, path)
        finally:
            os.close(fd)

    def listed(self, names: Iterable[str]) -> Iterator[Member]:
        for name in names:
            try:
                yield from self._one(f"/{name}", name, None)
            except OSError as error:
                if not (self._skips_missing and error.errno in GONE):
                    raise _failure("read", f"/{name}", error) from None

    def tree(self, top: str, top_name: str) -> Iterator[Member]:
        """Yields each directory before what is in it. What is removed meanwhile is left out."""
        waiting = [(top, top_name)]
        while waiting:
            path, name = waiting.pop()
            inside: list[str] = []
            try:
                yield from self._one(path, name, inside)
            except OSError as error:
                if path == top or error.errno not in GONE:
                    raise _failure("read", path, error) from None
            if not (top == "/" and path in KERNELS_DIRECTORIES and os.path.ismount(path)):
                waiting += [(posixpath.join(path, each), f"{name}/{each}") for each in sorted(inside, reverse=True)]


def _attributes(fd: int) -> dict[str, str]:
    try:
        names = os.listxattr(fd)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    wanted = attributes.kept({attributes.PREFIX + name: "" for name in names})
    found = {}
    for key in wanted:
        # Capabilities whose root has no id here can't be read.
        with contextlib.suppress(OSError):
            found[key] = os.getxattr(fd, key.removeprefix(attributes.PREFIX)).decode(errors="surrogateescape")
    return found


class _Writer:
    def __init__(self, top: str, keeps_owners: bool, keeps_kinds: bool) -> None:
        self._top = top
        self._keeps_owners = keeps_owners
        self._keeps_kinds = keeps_kinds
        self._directories: list[tuple[str, tarfile.TarInfo]] = []

    def _path(self, name: str) -> str:
        name = posixpath.normpath(name)
        if name.partition("/")[0] == "..":
            raise SdockerError(f"the archive's {name} lies outside {self._top}", "pack it again without `..`")
        return posixpath.normpath(posixpath.join(self._top, name))

    def _make_directories(self, path: str) -> None:
        try:
            _enter(path)
        except FileNotFoundError:
            self._make_directories(posixpath.dirname(path))
            os.mkdir(posixpath.basename(path), 0o755)
            _enter(path)

    def _make_room(self, path: str, info: tarfile.TarInfo) -> None:
        """A link in the way is replaced, and not followed."""
        last = posixpath.basename(path)
        try:
            is_directory = stat.S_ISDIR(os.lstat(last).st_mode)
        except FileNotFoundError:
            return
        if self._keeps_kinds and is_directory != info.isdir():
            kinds = ("directory", "non-directory") if is_directory else ("non-directory", "directory")
            raise SdockerError(f"cannot overwrite {kinds[0]} {path} with {kinds[1]} {info.name}", "remove it first")
        if not is_directory:
            os.unlink(last)
        elif not info.isdir():
            shutil.rmtree(last)

    def _give_owner(self, file: int | str, info: tarfile.TarInfo) -> None:
        if self._keeps_owners:
            # An id that the user does not have leaves the file theirs.
            with contextlib.suppress(OSError, OverflowError):
                os.chown(file, info.uid, info.gid, follow_symlinks=isinstance(file, int))

    def _finish(self, fd: int, info: tarfile.TarInfo) -> None:
        self._give_owner(fd, info)
        for key, value in attributes.kept(info.pax_headers).items():
            # As in Docker, they are set where the file system has them.
            with contextlib.suppress(OSError):
                os.setxattr(fd, key.removeprefix(attributes.PREFIX), value.encode(errors="surrogateescape"))
        os.chmod(fd, stat.S_IMODE(info.mode))
        os.utime(fd, (info.mtime, info.mtime))

    def _create(self, path: str, info: tarfile.TarInfo, content: Iterable[bytes]) -> None:
        last = posixpath.basename(path)
        if info.isdir():
            with contextlib.suppress(FileExistsError):
                os.mkdir(last, stat.S_IMODE(info.mode) | 0o700)
            self._directories.append((path, info))
        elif info.isreg():
            with open(last, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(content)
                file.flush()
                self._finish(file.fileno(), info)
        elif info.islnk():
            directory, source = posixpath.split(self._path(info.linkname))
            fd = syscalls.open_directory(directory)
            os.link(source, last, src_dir_fd=fd, follow_symlinks=False)
            os.close(fd)
        elif info.issym() or info.isfifo():
            if info.issym():
                os.symlink(info.linkname, last)
            else:
                os.mkfifo(last, stat.S_IMODE(info.mode))
            self._give_owner(last, info)
            os.utime(last, (info.mtime, info.mtime), follow_symlinks=False)
        else:
            raise SdockerError(f"can't make {path}: it is a device, or of no known kind", "leave it out")

    def extract(self, members: Iterable[Member]) -> None:
        path = self._top
        try:
            for info, content in members:
                path = self._path(info.name)
                if path != self._top:
                    self._make_directories(posixpath.dirname(path))
                    self._make_room(path, info)
                    self._create(path, info, content)
                elif not info.isdir():
                    raise SdockerError(f"the archive has a file named {info.name}", "give each file a name")
            for path, info in reversed(self._directories):
                # It may have been there before and be someone else's, or have been replaced since.
                with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                    _enter(posixpath.dirname(path))
                    fd = os.open(posixpath.basename(path), os.O_DIRECTORY | OPENING)
                    self._finish(fd, info)
                    os.close(fd)
        except OSError as error:
            raise _failure("write", path, error) from None


def describe(root: int, users: int, path: str) -> Iterator[bytes]:
    """Yields a line of JSON, with the fields of Docker's X-Docker-Container-Path-Stat."""
    _confine(root, users)
    yield _description(path, *_located(path, follows=False))


def pack(root: int, users: int, path: str, follows: bool, name: str) -> Iterator[bytes]:
    """Yields the line that `describe` does, and then an archive in which the path has this name."""
    _confine(root, users)
    found, status = _located(path, follows)
    yield _description(path, found, status)
    yield from streams.gathered(streams.archive(_Reader(skips_missing=False).tree(found, name)))


def pack_listed(root: int, users: int, skips_missing: bool) -> Iterator[bytes]:
    """Yields an archive of the paths on stdin, each of which ends with a NUL."""
    _confine(root, users)
    names = map(os.fsdecode, sys.stdin.buffer.read().split(b"\0")[:-1])
    yield from streams.gathered(streams.archive(_Reader(skips_missing).listed(names)))


def unpack(root: int, users: int, path: str, keeps_owners: bool, keeps_kinds: bool) -> Iterable[bytes]:
    """Unpacks stdin into a directory. With `keeps_kinds`, no directory replaces a file, nor a file a directory."""
    _confine(root, users)
    os.umask(0)
    found, status = _located(path, follows=True)
    if not stat.S_ISDIR(status.st_mode):
        raise SdockerError(f"extraction point is not a directory: {path}", "name a directory")
    try:
        _Writer(found, keeps_owners, keeps_kinds).extract(streams.entries(streams.chunks_of(sys.stdin.buffer)))
    except (tarfile.TarError, EOFError, ValueError, OverflowError) as error:
        raise SdockerError(f"the archive is damaged: {error}", "make it again with tar") from None
    return ()
