"""What a client follows of containers: logs, attach, stats and events."""

import contextlib
import datetime
import json
import os
import re
import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..common.errors import NotFound
from ..common.filters import Filters, passes
from ..common.frozen import replace
from ..keeper.logs import SECOND, Line
from ..wire import operations as op
from ..wire import schema
from . import node, stdio, views
from .http import Answer, BadRequest, Hijack, Request, Routes, Stream, Unserved, json_line

EVENT_FILTERS = ("type", "event", "container", "image", "label", "scope")

route = Routes()


def _nanoseconds(request: Request, name: str) -> int:
    """Clients write a time as seconds since 1970, with or without a fraction."""
    if not (found := re.fullmatch(r"([0-9]{1,11})(?:\.([0-9]+))?", request.text(name, "0"))):
        raise BadRequest(f"{name}={request.text(name)[:40]} is not a number of seconds since 1970")
    return int(found[1]) * SECOND + int((found[2] or "").ljust(9, "0")[:9])


def _log(request: Request, wanted: op.ReadLogs, since: int, until: int) -> Iterator[tuple[bytes, int]]:
    """Yields the log's lines between two times in nanoseconds.

    The keeper takes only whole seconds, so the rest is done here by the lines' stamps, which sort as text.
    """
    first, last = (Line(moment, 0, b"").stamped() for moment in (since, until))
    exact = replace(wanted, timestamps=True, since=since // SECOND, until=-(-until // SECOND))
    for data, stream in node.Watched(request.peer).follow(exact):
        stamp = data[: len(first)]
        if first <= stamp and not (until and last < stamp):
            yield data if wanted.timestamps else data[len(first) :], stream


def _streams(request: Request) -> list[int]:
    return [number for number, name in ((1, "stdout"), (2, "stderr")) if request.flag(name)]


@route("GET", "/containers/{name}/logs")
def logs(request: Request, name: str) -> Answer:
    if not (streams := _streams(request)):
        raise BadRequest("Bad parameters: you must choose at least one stream")
    container, settings = node.find(name)
    if container.plan.log_driver == "none":
        raise Unserved("the log of a container whose log driver is none")
    tail = request.number("tail") if re.fullmatch("[0-9]+", request.text("tail")) else -1
    wanted = op.ReadLogs(container.id, request.flag("follow"), request.flag("timestamps"), tail, 0, 0)
    lines = _log(request, wanted, _nanoseconds(request, "since"), _nanoseconds(request, "until"))
    is_raw = settings.process.tty
    chunks = (stdio.framed(data, stream, is_raw) for data, stream in lines if stream in streams)
    return Stream(chunks, stdio.content_type(request, is_raw))


@route("POST", "/containers/{name}/attach")
def attach(request: Request, name: str) -> Answer:
    container, settings = node.find(name)
    node.refuse_paused(container)
    process = settings.process
    streams = _streams(request)
    keys = stdio.detach_keys(request.text("detachKeys")) if process.tty else b""
    outputs: list[Iterator[tuple[bytes, int]]] = []
    stdin: list[int] = []
    if request.flag("stream"):
        # The client may start the container as soon as it has the headers, so it must be attached by then.
        keeper = node.Watched(request.peer)
        outputs.append(keeper.follow(op.AttachContainer(container.id, request.flag("stdin"))))
        next(outputs[0])
        stdin = keeper.handles
    if request.flag("logs") and container.started and container.plan.log_driver != "none":
        outputs.insert(0, _log(request, op.ReadLogs(container.id, False, False, -1, 0, 0), 0, time.time_ns()))

    def talk(peer: socket.socket, early: bytes) -> None:
        def leave_with_stdin() -> None:
            """As in Docker, a client whose stdin ends is detached, unless that ends the command's stdin too."""
            if process.tty or not process.stdin_once:
                stdio.hang_up(peer)

        for fd in stdin:
            stdio.feed(peer, early, fd, keys, leave_with_stdin)
        for output in outputs:
            for data, stream in output:
                if stream in streams:
                    peer.sendall(stdio.framed(data, stream, process.tty))

    return Hijack(talk, stdio.content_type(request, process.tty))


def _sample(name: str, before: Mapping[str, Any]) -> dict[str, Any]:
    (usage,) = node.ask(op.ReadStats((name,), ended_too=True))
    cpus = len(os.sched_getaffinity(0))
    # Clients show total_usage / system_cpu_usage * online_cpus.
    cpu = {
        "cpu_usage": {"total_usage": int(usage.cpu_seconds * SECOND)},
        "system_cpu_usage": time.monotonic_ns() * cpus,
        "online_cpus": cpus,
    }
    return {
        "id": usage.container.id,
        "name": f"/{usage.container.name}",
        "read": datetime.datetime.now(datetime.timezone.utc).isoformat(),
        "preread": before.get("read", views.NEVER),
        "cpu_stats": cpu,
        "precpu_stats": before.get("cpu_stats", {"cpu_usage": {"total_usage": 0}}),
        "memory_stats": {"usage": usage.memory, "limit": views.memory_limit(usage.container)},
        "pids_stats": {"current": usage.threads},
        "blkio_stats": {},
        "networks": {},
    }


def _stays_a_second(peer: socket.socket) -> bool:
    poller = select.poll()
    poller.register(peer, select.POLLHUP)
    return not poller.poll(1000)


@route("GET", "/containers/{name}/stats")
def stats(request: Request, name: str) -> Answer:
    def samples(sample: dict[str, Any]) -> Iterator[bytes]:
        yield json_line(sample)
        with contextlib.suppress(NotFound):
            while _stays_a_second(request.peer):
                yield json_line(sample := _sample(sample["id"], sample))

    first = _sample(name, {})
    if request.flag("stream", default=True):
        return Stream(samples(first))
    if request.flag("one-shot") or not _stays_a_second(request.peer):
        return first
    return _sample(first["id"], first)


def _is_wanted(event: op.Event, filters: Filters) -> bool:
    tests: dict[str, Callable[[str], bool]] = {
        "type": lambda text: text == "container",
        "scope": lambda text: text == "local",
        "event": lambda text: text in (event.action, event.action.partition(":")[0]),
        "container": lambda text: event.id.startswith(text) or text.removeprefix("/") == event.name,
        "image": lambda text: views.image_name(text) == views.image_name(event.image),
    }
    return passes(filters, event.labels, tests)


def _described(event: op.Event) -> dict[str, Any]:
    image = views.image_name(event.image)
    return {
        "status": event.action,
        "id": event.id,
        "from": image,
        "Type": "container",
        "Action": event.action,
        "Actor": {"ID": event.id, "Attributes": event.labels | event.details | {"image": image, "name": event.name}},
        "scope": "local",
        "time": event.nanoseconds // SECOND,
        "timeNano": event.nanoseconds,
    }


@route("GET", "/events")
def events(request: Request) -> Answer:
    filters = request.filters(EVENT_FILTERS)
    since = _nanoseconds(request, "since")
    until = _nanoseconds(request, "until")
    # From now on, whenever the keeper comes to hear of it.
    wanted = op.ReadEvents(since if request.text("since") or until else time.time_ns(), until)

    def lines() -> Iterator[bytes]:
        for data in node.Watched(request.peer).download(wanted):
            if _is_wanted(event := schema.load(op.Event, json.loads(data)), filters):
                yield json_line(_described(event))

    return Stream(lines())
