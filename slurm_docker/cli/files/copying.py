"""`cp`. Docker's rules for a path that exists or not, or ends in `/.`, are those of the program cp."""

import os
import posixpath

from ...common.errors import SdockerError
from .container import ContainerFiles


def _cp(keeps_owners: bool) -> list[str]:
    kept = "mode,timestamps,links,ownership" if keeps_owners else "mode,timestamps,links"
    # A link in the way is replaced, and not followed out of the container.
    return ["cp", "--recursive", "--no-dereference", "--remove-destination", f"--preserve={kept}"]


def _copy(files: ContainerFiles, source: str, name: str, target: str, keeps_owners: bool) -> None:
    """`name` is the source's as the user wrote it, which for a link is not that of its target."""
    if os.path.isdir(target):
        target = os.path.join(target, name)
    elif target.endswith("/") and not os.path.isdir(source):
        raise SdockerError(f"the directory {target.removeprefix(files.top)} does not exist", "create it first")
    files.run([*_cp(keeps_owners), "--no-target-directory", "--", source, target])


def _name(path: str) -> str:
    name = posixpath.basename(path.rstrip("/"))
    return "." if name in ("", "..") else name


def out_of(container: str, source: str, target: str, keeps_owners: bool, follows: bool) -> None:
    files = ContainerFiles(container, "copy")
    files.become_root()
    found = files.source(source, follows)
    if target == "-":
        directory, name = (found, ".") if _name(source) == "." else os.path.split(found)
        files.run(["tar", "--create", "--numeric-owner", f"--directory={directory}", "--", name])
    else:
        _copy(files, found, _name(source), target, keeps_owners)


def into(container: str, source: str, target: str, keeps_owners: bool, follows: bool) -> None:
    files = ContainerFiles(container, "copy")
    files.become_root()
    place = files.resolve(target, follows=True)
    if target.endswith("/"):
        place += "/"
    if source == "-":
        owners = "--same-owner" if keeps_owners else "--no-same-owner"
        files.run(["tar", "--extract", "--preserve-permissions", owners, f"--directory={place}"])
    else:
        _copy(files, os.path.realpath(source) if follows else source, _name(source), place, keeps_owners)
