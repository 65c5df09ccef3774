"""`cp`, by Docker's rules for a path that exists or not, or ends in `/.`. Both sides are read and written confined."""

import contextlib
import os
import posixpath
import sys

from ..common.errors import NotFound, SdockerError
from ..images import archives
from .container import ContainerFiles
from .trees import Tree, is_directory


def name_of(path: str) -> str:
    name = posixpath.basename(path.rstrip("/"))
    return "." if name in ("", "..") else name


def _directory_on_node(path: str, users: int) -> Tree:
    try:
        return Tree(os.open(path or ".", os.O_PATH | os.O_DIRECTORY), users)
    except OSError as error:
        raise SdockerError(f"can't open the directory {path}: {error.strerror}", "check the path") from None


def _destination(target: str, is_a_directory: bool, source: str) -> tuple[str, str]:
    """Returns the directory that the copy goes into, and its name there."""
    return (target, name_of(source)) if is_a_directory else posixpath.split(target.rstrip("/"))


def _check_slash(target: str, is_a_directory: bool, copies_directory: bool) -> None:
    if target.endswith("/") and not (is_a_directory or copies_directory):
        raise SdockerError(f"the directory {target} does not exist", "create it first")


def out_of(container: str, source: str, target: str, keeps_owners: bool, follows: bool) -> None:
    files = ContainerFiles(container, "copy")
    if target == "-":
        sys.stdout.buffer.writelines(files.tree.pack(source, name_of(source), follows)[1])
        return
    directory, name = _destination(target, os.path.isdir(target), source)
    described, archive = files.tree.pack(source, name, follows)
    _check_slash(target, os.path.isdir(target), is_directory(described))
    _directory_on_node(directory, files.tree.users).unpack("/", archive, keeps_owners, keeps_kinds=True)


def into(container: str, source: str, target: str, keeps_owners: bool, follows: bool) -> None:
    files = ContainerFiles(container, "copy")
    if source == "-":
        files.tree.unpack(target, archives.unpacked(sys.stdin.buffer), keeps_owners, keeps_kinds=True)
        return
    if not os.path.lexists(source):
        raise NotFound(f"Could not find the file {source}", "check the path")
    is_a_directory = False
    with contextlib.suppress(NotFound):
        described = files.tree.describe(target)
        if described["linkTarget"]:
            target = described["linkTarget"]
            described = files.tree.describe(target)
        is_a_directory = is_directory(described)
    directory, name = _destination(target, is_a_directory, source)
    is_link = os.path.islink(source) and not follows
    parent, last = os.path.split(source if is_link else os.path.realpath(source))
    described, archive = _directory_on_node(parent, files.tree.users).pack(last, name)
    _check_slash(target, is_a_directory, is_directory(described))
    files.tree.unpack(directory, archive, keeps_owners, keeps_kinds=True)
