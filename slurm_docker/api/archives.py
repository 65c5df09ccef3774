"""A container's files: archives in and out, `export`, `changes` and `commit`."""

import base64
import contextlib
import json
from typing import Any

from ..common import streams, workers
from ..common.frozen import replace
from ..files import cp
from ..files.container import ContainerFiles
from ..files.trees import Description
from ..images import archives, configs, instructions
from ..wire import operations as op
from . import answers, image_work, images, node, views
from .body import Fields
from .http import Answer, BadRequest, Request, Response, Routes

# These fields of a commit's body say only how a container is named and attached, and no image holds them.
OF_A_CONTAINER = (
    *("Hostname", "Domainname", "Image", "ArgsEscaped"),
    *("AttachStdin", "AttachStdout", "AttachStderr", "Tty", "OpenStdin", "StdinOnce"),
)

route = Routes()


def _path(request: Request) -> str:
    if not (path := request.text("path")):
        raise BadRequest("bad parameter: path cannot be empty")
    return path


def _stat_header(described: Description) -> dict[str, str]:
    return {"X-Docker-Container-Path-Stat": base64.b64encode(json.dumps(described).encode()).decode()}


@route("HEAD", "/containers/{id}/archive")
def describe(request: Request, container: str) -> Answer:
    with contextlib.closing(ContainerFiles(container, "copy")) as files, answers.refusing(BadRequest):
        return Response(200, None, _stat_header(files.tree.describe(_path(request))))


@route("GET", "/containers/{id}/archive")
def read(request: Request, container: str) -> Answer:
    path = _path(request)
    headers = {}

    def chunks() -> answers.Chunks:
        with contextlib.closing(ContainerFiles(container, "copy")) as files:
            with answers.refusing(BadRequest):
                described, archive = files.tree.pack(path, cp.name_of(path))
            headers.update(_stat_header(described))
            yield from archive

    return replace(answers.archive(chunks()), headers=headers)


@route("PUT", "/containers/{id}/archive")
def write(request: Request, container: str) -> Answer:
    path = _path(request)
    # Where the command is not root, the archive's ids would not be the container's.
    keeps_owners = not request.flag("copyUIDGID") and node.ask(op.InspectContainer(container)).plan.root
    with contextlib.closing(ContainerFiles(container, "copy")) as files, answers.refusing(BadRequest):
        archive = archives.unpacked(streams.as_file(request.body))
        files.tree.unpack(path, archive, keeps_owners, request.flag("noOverwriteDirNonDir"))
    return Response(200)


@route("GET", "/containers/{id}/export")
def export(_: Request, container: str) -> Answer:
    return answers.archive(workers.output(image_work.export, container))


@route("GET", "/containers/{id}/changes")
def changes(_: Request, container: str) -> Answer:
    return Response(200, workers.result(image_work.changes, container))


def _settings(request: Request, container: str) -> dict[str, Any]:
    """As in Docker, the image gets the container's settings, with those of the request's body on top."""
    body = Fields(request.json())
    own = views.image_settings(node.find(container)[0])
    settings = {name: body.text(name) or own.get(name, "") for name in ("User", "WorkingDir", "StopSignal")}
    settings["Healthcheck"] = body.table("Healthcheck") or own["Healthcheck"]
    for name in ("Labels", "ExposedPorts", "Volumes"):
        settings[name] = (own.get(name) or {}) | body.table(name) or None
    variables = [*own["Env"], *body.texts("Env")]
    settings["Env"] = [*{text.partition("=")[0]: text for text in variables}.values()]
    entrypoint = body.texts("Entrypoint")
    command = body.texts("Cmd")
    settings["Entrypoint"] = entrypoint or own["Entrypoint"]
    settings["Cmd"] = command or (None if entrypoint else own["Cmd"])
    body.finish(*OF_A_CONTAINER)
    return settings


@route("POST", "/commit")
def commit(request: Request) -> Answer:
    container = request.text("container")
    note = {
        "changes": request.query.get("changes", []),
        "message": request.text("comment"),
        "author": request.text("author"),
        "settings": _settings(request, container),
    }
    with answers.refusing(BadRequest):
        configs.checked_config(json.dumps({"config": note["settings"], "rootfs": {}}).encode())
        instructions.apply({}, tuple(request.query.get("changes", ())))
    name = images.new_name(request)
    return Response(201, workers.result(image_work.commit, container, name, note, request.flag("pause", True)))
