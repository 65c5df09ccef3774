"""Writes a stored image as Apptainer has them: as a SIF file, or as a directory, which it calls a sandbox."""

import os
import posixpath
import subprocess
import tarfile
from collections.abc import Callable, Iterable, Iterator

from ..common import streams
from ..common.errors import SdockerError
from ..plan import enroot, singularity
from . import merger, replacement, sif, squashfs, staging
from .index import Stored
from .merger import Member
from .tree import Metadata

# Apptainer mounts on these, and can't create them in a sandbox that it writes to.
DIRECTORIES = ("dev", "etc", "home", "proc", "root", "sys", "tmp", "var", "var/tmp")
OWN_DIRECTORIES = (".singularity.d", ".singularity.d/env", ".singularity.d/libs")
MOUNT_POINTS = {"/etc/hosts": "", "/etc/resolv.conf": ""}
MAX_SCRIPT = 2**20


def _file(path: str, text: str) -> Member:
    info = streams.header(path.lstrip("/"), len(content := os.fsencode(text)))
    info.mode = 0o755 if text.startswith("#!") else 0o644
    return info, [content]


def _with_settings(members: Iterable[Member], stored: Stored) -> Iterator[Member]:
    image = stored.image("")
    own = singularity.settings_files(image)
    missing = MOUNT_POINTS | singularity.usual_files((stored.config().get("config") or {}).get("Labels") or {})
    # Whether each path that we need is a directory, if the image has it.
    found = {"": True}
    for info, content in members:
        path = f"/{info.name}"
        if path in own:
            continue
        missing.pop(path, None)
        if info.name in (*DIRECTORIES, *OWN_DIRECTORIES):
            found[info.name] = info.isdir()
        if (path == "/etc/rc" or posixpath.dirname(path) == singularity.ENV) and 0 < info.size < MAX_SCRIPT:
            text = os.fsdecode(whole := b"".join(content))
            # enroot's settings would win over those that we write.
            is_outdated = enroot.is_rc(text) if path == "/etc/rc" else singularity.is_among_variables(path, text, image)
            yield _file(path, "#!/bin/sh\n") if is_outdated else (info, [whole])
        else:
            yield info, content
    for name in (*DIRECTORIES, *OWN_DIRECTORIES):
        if name not in found and found.get(posixpath.dirname(name)):
            found[name] = True
            yield merger.header(name, tarfile.DIRTYPE, Metadata(0o1777 if name.endswith("tmp") else 0o755, 0, 0)), ()
    if not found.get(".singularity.d/env"):
        raise SdockerError("the image's /.singularity.d/env is no directory, where its settings go", "save a .tar")
    yield from (_file(path, text) for path, text in (missing | own).items() if found[posixpath.dirname(path)[1:]])


def _write(image: Stored, write: Callable[[Iterator[Member]], None]) -> None:
    merger.Merge([*map(squashfs.source, image.paths())]).run(lambda members: write(_with_settings(members, image)))


def write_sif(image: Stored, path: str) -> None:
    """Writes the file whole or not at all, and in the place of an earlier one."""
    hint = f"nothing was saved; is there room for {path}?"
    with replacement.file(path) as partial:
        # Where Apptainer has the kernel mount an image, gzip is the only compressor that it is sure to know.
        _write(image, lambda members: squashfs.pack(partial, members, 4, hint, "gzip"))
        sif.wrap(partial)
        mode = os.stat(partial).st_mode
        os.chmod(partial, mode | (mode & 0o444) >> 2)


def remove_directory(path: str) -> None:
    """Removes a sandbox, which may have directories that are closed to their owner."""
    if os.path.isdir(path) and not os.path.islink(path):
        subprocess.run(["chmod", "-R", "u+rwX", "--", path], capture_output=True, check=False)
        subprocess.run(["rm", "-rf", "--one-file-system", "--", path], check=False)


def write_sandbox(image: Stored, path: str) -> None:
    """Writes the directory whole or not at all. It must not exist, or be empty. Every file in it is the caller's."""
    parent, name = os.path.split(os.path.abspath(path))
    partial = f"{parent}/.{name[:60]}.sdocker-{os.urandom(6).hex()}"
    try:
        with staging.at_the_end(lambda: remove_directory(partial)):
            os.mkdir(partial)
            _write(image, lambda members: squashfs.extract(members, partial))
            os.rename(partial, path)
    except OSError as error:
        raise SdockerError(f"can't write {path}: {error.strerror}", "nothing was saved; choose another place") from None
