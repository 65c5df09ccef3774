"""Copies images between the engine and the user's store."""

import contextlib
import hashlib
import os
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..client.library import Library
from ..common import programs
from ..common.errors import NotFound, SdockerError
from ..plan import references
from ..store import archives, exporting
from ..store.index import Stored
from .engine import Engine


def bases(dockerfile: str, arguments: Mapping[str, str]) -> list[str]:
    """The names that a Dockerfile may take images by. A wrong guess costs only a look."""
    text, values = re.sub(r"\\[ \t]*\r?\n", " ", dockerfile), dict(arguments)
    for name, default in re.findall(r"(?im)^\s*ARG\s+(\w+)=(\S*)", text):
        values.setdefault(name, string.Template(default.strip("\"'")).safe_substitute(values))
    text = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda match: values.get(match[1]) or match[2], text)
    stages = {name.lower() for name in re.findall(r"(?im)^\s*FROM\s.*\sAS\s+(\S+)", text)} | {"scratch"}
    names = re.findall(r"(?im)(?:^\s*FROM\s+(?:--\S+\s+)*|[-,=]from=)([^\s,]+)", text)
    found = (string.Template(name).safe_substitute(values) for name in names)
    return [*dict.fromkeys(name for name in found if name not in stages and not name.isdecimal())]


def of_compose(project: Mapping[str, Any]) -> Iterator[str]:
    """`project` is what `docker compose config` prints."""
    for service in (project.get("services") or {}).values():
        build = service.get("build")
        if not build:
            yield from filter(None, [service.get("image")])
            continue
        text = build.get("dockerfile_inline", "")
        path = os.path.join(build.get("context", "."), build.get("dockerfile", "Dockerfile"))
        with contextlib.suppress(OSError), open(os.devnull if text else path, errors="replace") as file:
            text += file.read()
        yield from bases(text, {name: value for name, value in (build.get("args") or {}).items() if value})


def built_by_compose(project: Mapping[str, Any]) -> list[str]:
    services = (project.get("services") or {}).items()
    return [each.get("image") or f"{project['name']}-{name}" for name, each in services if each.get("build")]


class Exchange:
    def __init__(self, engine: Engine, library: Library) -> None:
        self.engine, self.library = engine, library

    def _docker(self, words: Sequence[str], given: Iterable[bytes] = ()) -> Iterator[bytes]:
        env = self.engine.environment(os.environ)
        return programs.output([self.engine.docker, *words], "`sdocker engine logs` may have more", given, env=env)

    def has(self, name: str) -> bool:
        return self.engine.ask("image", "inspect", "--format={{json .Id}}", name) is not None

    def put(self, name: str) -> None:
        """Into the engine, unless it has been given this version."""
        library, whole = self.library, self.library.allowed(name)
        image_id = str(library.inspect(name)["Id"])
        mark = f"{self.engine.places.data}/given-{hashlib.sha256(f'{whole} {image_id}'.encode()).hexdigest()}"
        if os.path.exists(mark) and self.has(name):
            return
        library.user.progress(f"copying {name} into the job's Docker")
        archive = exporting.docker_archive([(library.readable(name), whole)])
        b"".join(self._docker(["load", "--quiet"], archive))
        open(mark, "w").close()

    def known(self, names: Iterable[str]) -> list[str]:
        """Those of the names that `run` knows here. The engine pulls the others itself."""
        known = []
        for name in dict.fromkeys(names):
            with contextlib.suppress(SdockerError):
                if not references.is_id(name) and not references.parse(name).digest and self.library.inspect(name):
                    known.append(name)
        return known

    def get(self, name: str) -> Stored:
        """Into the store."""
        if not self.has(name):
            raise NotFound(
                f"No such image in the job's Docker: {name}", "`sdocker with-docker docker images` lists them"
            )
        names = [] if references.is_id(name) else [self.library.new_name(name)]
        with self.library.writing() as writer, archives.opened(name, self._docker(["save", name])) as (image, *_):
            self.library.name(writer, stored := writer.add_packed(image), names)
        return stored
