"""Containers from their start to their removal."""

import contextlib
import os
import signal
from collections.abc import Iterator

from ..common.errors import AlreadyRunning, Conflict, NotFound, SdockerError, last_reported
from ..common.units import parse_signal
from ..task import run
from ..wire import operations as op
from ..wire.run import Settings
from . import answers, node, processes, restarts, stdio, views
from .http import Answer, BadRequest, Request, Response, Routes, Stream, Unserved, json_line

# Docker's command chooses its exit status by these words.
CAUSES = {126: "permission denied", 127: "executable file not found"}
NOT_MODIFIED = Response(304)

route = Routes()


def _signal(request: Request) -> int | None:
    with answers.refusing(BadRequest):
        return parse_signal(request.text("signal"), "signal") if request.text("signal") else None


def _stop(request: Request, container: op.ContainerInfo, starts_again: bool) -> None:
    seconds = request.number("t") if request.text("t") else None
    node.ask(op.StopContainer(container.id, _signal(request), seconds, starts_again))


def start_again(container: op.ContainerInfo, settings: Settings) -> None:
    spec = run.again(container.id, settings, os.environ, detach=True)
    with open(os.memfd_create("errors"), "rb") as errors:
        with node.as_task() as keeper:
            client = run.spawn(spec, os.environ, keeper, (stdio.NULL, stdio.NULL, errors.fileno()))
        status = os.waitstatus_to_exitcode(os.waitpid(client, 0)[1])
        text = os.pread(errors.fileno(), 4096, 0).decode(errors="replace")
    if status:
        with contextlib.suppress(NotFound):
            node.ask(op.WaitContainer(container.id))
        error = last_reported(text) or SdockerError(text.strip())
        raise BadRequest(f"{CAUSES.get(status, 'the command did not start')}: {error.message}", error.hint)
    if settings.process.tty and all(size := views.console_size(settings.process)):
        with contextlib.suppress(NotFound):
            node.ask(op.ResizeTerminal(container.id, *size))


@route("POST", "/containers/{name}/start")
def start(request: Request, name: str) -> Answer:
    if request.text("checkpoint") or request.json():
        raise Unserved("a start with a checkpoint or a body")
    container, settings = node.find(name)
    node.refuse_paused(container)
    if container.running:
        return NOT_MODIFIED
    try:
        start_again(container, settings)
    except AlreadyRunning:
        return NOT_MODIFIED
    except SdockerError:
        # Docker's command waits for this removal.
        if container.metadata.remove:
            with contextlib.suppress(NotFound, Conflict):
                node.ask(op.RemoveContainer(container.id, force=False))
        raise
    return None


@route("POST", "/containers/{name}/stop")
def stop(request: Request, name: str) -> Answer:
    container, _ = node.find(name)
    if not (container.running or restarts.is_due(container)):
        return NOT_MODIFIED
    with contextlib.suppress(NotFound):
        _stop(request, container, starts_again=False)
    return None


@route("POST", "/containers/{name}/restart")
def restart(request: Request, name: str) -> None:
    container, settings = node.find(name)
    # One that can't be started again is not stopped.
    run.again(container.id, settings, os.environ, detach=True)
    _stop(request, container, starts_again=True)
    with contextlib.suppress(AlreadyRunning):
        start_again(container, settings)


@route("POST", "/containers/{name}/kill")
def kill(request: Request, name: str) -> None:
    node.ask(op.KillContainer(name, _signal(request) or signal.SIGKILL))


@route("POST", "/containers/{name}/wait")
def wait(request: Request, name: str) -> Answer:
    condition = request.text("condition", "not-running")
    if condition not in ("not-running", "next-exit", "removed"):
        raise BadRequest(f'invalid condition: "{condition[:40]}"')
    waiting = node.Watched(request.peer).follow(op.WaitContainer(name, condition))  # type: ignore[arg-type]
    # Docker's command starts the container only when it has the headers, and by then the wait must have begun.
    next(waiting)

    def body() -> Iterator[bytes]:
        status = yield from waiting  # type: ignore[misc]
        yield json_line({"StatusCode": status})

    return Stream(body())


@route("DELETE", "/containers/{name}")
def remove(request: Request, name: str) -> None:
    if request.flag("link"):
        raise Unserved("links between containers")
    if restarts.policies and not request.flag("force") and restarts.is_due(node.find(name)[0]):
        raise Conflict(f"container {name} is restarting", "stop the container before removing it, or add --force")
    node.ask(op.RemoveContainer(name, request.flag("force")))


@route("POST", "/containers/prune")
def prune(request: Request) -> Answer:
    filters = request.filters(("label", "label!", "until"))
    removed = []
    for container in node.ask(op.ListContainers(ended_too=True)):
        is_needed = container.running or container.has_unsaved_files or restarts.is_due(container)
        if not is_needed and views.matches(container, filters):
            with contextlib.suppress(NotFound, Conflict):
                node.ask(op.RemoveContainer(container.id, force=False))
                removed.append(container.id)
    return {"ContainersDeleted": removed, "SpaceReclaimed": 0}


@route("POST", "/containers/{name}/rename")
def rename(request: Request, name: str) -> None:
    node.ask(op.RenameContainer(name, request.text("name")))


@route("POST", "/containers/{name}/pause")
def pause(_: Request, name: str) -> None:
    node.ask(op.PauseContainer(name, paused=True))


@route("POST", "/containers/{name}/unpause")
def unpause(_: Request, name: str) -> None:
    node.ask(op.PauseContainer(name, paused=False))


@route("POST", "/containers/{name}/resize")
def resize(request: Request, name: str) -> Answer:
    node.ask(op.ResizeTerminal(name, request.number("h"), request.number("w")))
    return Response()


@route("GET", "/containers/{name}/top")
def top(request: Request, name: str) -> Answer:
    pids = node.ask(op.ListProcesses(name))
    titles, rows = processes.table(pids, request.text("ps_args").split())
    return {"Titles": titles, "Processes": rows}


@route("GET", "/containers/json")
def listing(request: Request) -> Answer:
    filters = request.filters((*views.FILTERS, "before", "since"))
    limit = request.number("limit")
    ended_too = request.flag("all") or limit > 0 or bool(filters.keys() & {"status", "exited"})
    listed = node.ask(op.ListContainers(ended_too or bool(restarts.policies)))
    found = [restarts.shown(each) for each in listed]
    if not ended_too:
        found = [each for each in found if each.state not in ("created", "exited")]
    for key in ("before", "since"):
        for name in filters.pop(key, []) + request.query.get(key, []):
            moment = node.find(name)[0].created
            found = [each for each in found if (each.created < moment if key == "before" else each.created > moment)]
    summaries = [views.summary(each) for each in found if views.matches(each, filters)]
    return summaries[:limit] if limit > 0 else summaries


@route("GET", "/containers/{name}/json")
def inspect(_: Request, name: str) -> Answer:
    container = node.find(name)[0]
    found = views.inspection(restarts.shown(container))
    if policy := restarts.policies.get(container.id):
        found["RestartCount"] = policy.count
    return found
