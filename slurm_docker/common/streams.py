"""Bulk data as iterators of chunks, and tar archives made and read on the fly. Nothing here touches a disk."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

CHUNK = 256 * 1024
TAR_END = bytes(2 * tarfile.BLOCKSIZE)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class _Forward:
    """A file that can seek only forwards. tarfile's own mode for streams copies each byte several times."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.StreamError("an entry overlaps the one before it")
        while self._position < position and self.read(min(CHUNK, position - self._position)):
            pass


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """tarfile would take a damaged header for the archive's end, and drop the rest without a word."""
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


def as_file(chunks: Iterable[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Chunks(chunks), CHUNK)


def chunks_of(file: IO[bytes] | io.BufferedIOBase, size: int | None = None) -> Iterator[bytes]:
    """To the file's end, or exactly `size` bytes."""
    while size is None or size > 0:
        chunk = file.read(min(CHUNK, size or CHUNK))
        if not chunk and size is None:
            return
        if not chunk:
            raise EOFError("the data ends too early")
        size = size and size - len(chunk)
        yield chunk


def entry(info: tarfile.TarInfo, content: Iterable[bytes] = ()) -> Iterator[bytes]:
    """`content` must be as long as `info` says."""
    yield info.tobuf(tarfile.PAX_FORMAT, "utf-8")
    yield from content
    if padding := -info.size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def header(name: str, size: int, uid: int = 0, gid: int = 0) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.size = size
    info.uid = uid
    info.gid = gid
    return info


def file_entry(name: str, content: bytes, uid: int = 0, gid: int = 0) -> Iterator[bytes]:
    return entry(header(name, len(content), uid, gid), [content])


def _content(file: IO[bytes], size: int) -> Iterator[bytes]:
    try:
        yield from chunks_of(file, size)
    except EOFError as error:
        raise tarfile.ReadError(str(error)) from None


def entries(chunks: Iterable[bytes]) -> Iterator[tuple[tarfile.TarInfo, Iterable[bytes]]]:
    """Each entry by its relative name, with its content, which can be read only until the next is asked for."""
    file: Any = _Forward(as_file(chunks))
    with tarfile.TarFile(fileobj=file, tarinfo=_Header, encoding="utf-8") as archive:
        for info in archive:
            # Or it would keep every header of the archive.
            archive.members.clear()  # type: ignore[attr-defined]
            info.name = info.name.removeprefix("./").lstrip("/") or "."
            info.linkname = info.linkname.removeprefix("./").lstrip("/") if info.islnk() else info.linkname
            for key in ("path", "linkpath"):
                info.pax_headers.pop(key, None)  # type: ignore[attr-defined]
            content = archive.extractfile(info) if info.issparse() else file
            yield info, _content(content, info.size) if content and info.isreg() else ()
    # The chunks' source may check a digest or a status at its end.
    for _ in chunks_of(file):
        pass


def archive(members: Iterable[tuple[tarfile.TarInfo, Iterable[bytes]]]) -> Iterator[bytes]:
    for info, content in members:
        yield from entry(info, content)
    yield TAR_END


def gathered(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Fewer and larger chunks, for a socket."""
    waiting = []
    size = 0
    for chunk in chunks:
        waiting.append(chunk)
        size += len(chunk)
        if size >= CHUNK:
            yield b"".join(waiting)
            waiting.clear()
            size = 0
    if size:
        yield b"".join(waiting)
