"""`apptainer pull`, `build` and `inspect`."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...common.errors import SdockerError
from ...common.units import check_platform
from ...images import apptainer_files, files, roots
from ...images.library import Library
from ...plan import references, singularity
from ..options import Options
from . import actions, flags

# The file that has each part of an image's description.
PARTS = {
    "deffile": f"{singularity.TOP}/Singularity",
    "runscript": singularity.RUNSCRIPT,
    "startscript": singularity.STARTSCRIPT,
    "test": f"{singularity.TOP}/test",
    "helpfile": f"{singularity.TOP}/runscript.help",
}
DEFINITION_HINT = "write a Dockerfile, and then: sdocker build -t NAME . && sdocker save -o FILE.sif NAME"


def _is_definition(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(65536)
        return b"\0" not in start[:1024] and b"bootstrap" in start.lower()
    return False


def _check_free(path: str, options: Options) -> None:
    """Refuses a path that can't be written, before a fetch that may be long."""
    if not os.path.isdir(os.path.dirname(path)):
        raise SdockerError(f"can't write {path}: its directory does not exist", "create that first")
    if not os.path.lexists(path):
        return
    if not options.on("--force"):
        raise SdockerError(f"{path} already exists", "add --force to replace it")
    is_full = os.path.isdir(path) and os.listdir(path)
    if is_full and not os.path.isdir(path + singularity.TOP):
        raise SdockerError(f"{path} is a directory, and no sandbox that --force could replace", "name another")


def _replace(path: str, write: Callable[[str], None]) -> None:
    """Replaces an image where the old or the new one is a directory.

    The old one goes only once the new one is whole.
    """
    fresh = f"{os.path.dirname(path)}/.sdocker-{os.urandom(6).hex()}"
    write(fresh)
    os.rename(path, old := f"{fresh}.old")
    os.rename(fresh, path)
    if os.path.isdir(old) and not os.path.islink(old):
        apptainer_files.remove_directory(old)
    else:
        os.unlink(old)


def _write(verb: str, options: Options, path: str, source: str, is_quiet: bool) -> None:
    if _is_definition(source):
        raise SdockerError(f"{source} is a definition file, and those can't be built", DEFINITION_HINT)
    if options.last("--arch"):
        check_platform(f"linux/{options.last('--arch')}")
    name = actions.image_name(source)
    path = os.path.abspath(path)
    flags.warn(verb, options, source.startswith(actions.REGISTRY))
    _check_free(path, options)
    known = Library(is_quiet)
    if source.startswith(actions.REGISTRY):
        known.pull(name)
    image = known.readable(name)
    write = apptainer_files.write_sandbox if options.on("--sandbox") else apptainer_files.write_sif
    if options.on("--force") and (os.path.isdir(path) or (options.on("--sandbox") and os.path.lexists(path))):
        _replace(path, lambda fresh: write(image, fresh))
    else:
        write(image, path)


def _usual_name(source: str) -> str:
    name = actions.image_name(source)
    if files.is_file(name):
        return f"{os.path.basename(files.path_of(name))}_latest.sif"
    parsed = references.parse(name)
    return f"{parsed.repository.rpartition('/')[2]}_{parsed.tag or parsed.digest.replace(':', '.')}.sif"


def _labels(text: str) -> dict[str, str]:
    with contextlib.suppress(ValueError, AttributeError):
        return {name: str(value) for name, value in sorted(json.loads(text).items())}
    return {}


def _attributes(read: Callable[[str], str], names: Sequence[str], wanted: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {part: read(path).rstrip("\n") for part, path in PARTS.items() if part in wanted}
    if "environment" in wanted:
        paths = [f"{singularity.ENV}/{name}" for name in sorted(names) if name.startswith(("10-docker", "90-", "91-"))]
        found["environment"] = {path: read(path).rstrip("\n") for path in paths}
    if "labels" in wanted:
        found["labels"] = _labels(read(f"{singularity.TOP}/labels.json"))
    return {part: value for part, value in found.items() if value}


def _inspect(options: Options, text: str) -> None:
    name = actions.image_name(text)
    if not files.resolve(name).is_squashfs:
        raise SdockerError(f"{text} is no SIF file or sandbox", "use `sdocker inspect`")
    wanted = [part for part in (*PARTS, "environment", "labels") if options.on(f"--{part}") or options.on("--all")]
    with roots.opened(name) as (read, names):
        found = _attributes(read, names, wanted or ["labels"])
    if options.on("--json") or options.on("--all"):
        # Clients take an image with no attributes for an empty directory.
        attributes = found if wanted else {"labels": {}} | found
        print(json.dumps({"data": {"attributes": attributes}, "type": "container"}, indent="\t"))
        return
    for part in PARTS:
        if part in found:
            print(found[part])
    for path, script in found.get("environment", {}).items():
        print(f"=== {path} ===\n{script}\n")
    for label, value in found.get("labels", {}).items():
        print(f"{label}: {value}")


def main(verb: str, words: Sequence[str], host: Mapping[str, str], is_quiet: bool) -> None:
    options, arguments = flags.read(verb, words, host)
    if verb == "inspect" and len(arguments) == 1:
        _inspect(options, arguments[0])
    elif verb == "build" and len(arguments) == 2:
        _write(verb, options, arguments[0], arguments[1], is_quiet)
    elif verb == "pull" and len(arguments) in (1, 2):
        *named, source = arguments
        path = options.last("--name") or "".join(named) or _usual_name(source)
        _write(verb, options, os.path.join(options.last("--dir"), path), source, is_quiet)
    else:
        usage = {"inspect": "IMAGE", "build": "FILE docker://NAME", "pull": "[FILE] docker://NAME"}[verb]
        raise SdockerError(f"{verb} got {len(arguments)} arguments", f"write: apptainer {verb} [FLAGS] {usage}")
