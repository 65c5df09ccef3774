"""Docker's calls on containers."""

import contextlib
import struct
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..common.streams import CHUNK, as_file
from ..plan.model import INSIDE
from . import images
from .api import Engine, Refused, Watch


def start(engine: Engine, name: str, config: dict[str, Any]) -> int:
    """Returns the pid of the container's first process, or 0 if it has ended already."""
    with engine.call() as client:
        client.create_container_from_config(config, name)
        client.start(name)
        return int(client.inspect_container(name)["State"]["Pid"])


def start_blank(engine: Engine, name: str, config: dict[str, Any]) -> int:
    """Its empty image may not have been made yet, or may have been pruned."""
    try:
        return start(engine, name, config)
    except Refused as error:
        if error.status != 404 or "image" not in error.explanation:
            raise
    images.empty(engine)
    return start(engine, name, config)


def keep_running(engine: Engine, name: str, image: str, shim: str) -> int:
    """A container that only waits. Returns its pid."""
    with contextlib.suppress(Refused), engine.call() as client:
        if pid := int(client.inspect_container(name)["State"]["Pid"]):
            return pid
    remove(engine, name)
    host = {
        "Runtime": engine.config.runtime,
        "AutoRemove": True,
        "Init": False,
        "CapDrop": ["ALL"],
        "NetworkMode": "host",
        "UsernsMode": "host",
        "LogConfig": {"Type": "none"},
        "Mounts": [{"Type": "bind", "Source": shim, "Target": f"{INSIDE}/shim", "ReadOnly": True}],
    }
    config = {"Image": image, "Entrypoint": [f"{INSIDE}/shim", "hold"], "User": "65534:65534", "HostConfig": host}
    return start(engine, name, config | {"Labels": {"sdocker.job": ""}})


def exit_status(engine: Engine, name: str) -> int | None:
    """Of a container whose first process has ended. Docker learns of that a moment later than we do."""
    try:
        with engine.quick_call() as client:
            return int(client.wait(name, timeout=client.timeout)["StatusCode"])
    except Refused:
        return None


def remove(engine: Engine, name: str) -> None:
    """Returns once the container is gone, whoever removed it."""
    deadline = time.monotonic() + engine.config.timeout_seconds
    while True:
        try:
            with engine.call() as client:
                client.remove_container(name, v=True, force=True)
            return
        except Refused as error:
            if error.status == 404:
                return
            if error.status != 409 or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def names(engine: Engine, **filters: str) -> list[str]:
    """Labels only narrow the search: an image can carry any label, but it can't choose a container's name."""
    with engine.quick_call() as client:
        found = client.containers(all=True, filters={"label": "sdocker.job", **filters})
    return [name.lstrip("/") for container in found for name in container["Names"] or []]


def commit(engine: Engine, name: str, image: str) -> None:
    repository, version = image.rsplit(":", 1)
    wanted = {"container": name, "repo": repository, "tag": version, "pause": "0"}
    with engine.memory.transfers.one(), engine.stream("POST", "/commit", params=wanted):
        pass


@contextlib.contextmanager
def files_of_image(engine: Engine, image_id: str, name: str) -> Iterator[Iterator[bytes]]:
    """An archive, read from a container of this name that never starts.

    Not by Docker's export, which in 26.1 leaves the container's layer mounted for good.
    """
    with engine.call() as client:
        # Docker would fill each of the image's volumes.
        covers = dict.fromkeys((client.inspect_image(image_id).get("Config") or {}).get("Volumes") or [], "")
        config = {"Image": image_id, "Entrypoint": ["none"], "Labels": {"sdocker.job": ""}}
        client.create_container_from_config(config | {"HostConfig": {"NetworkMode": "none", "Tmpfs": covers}}, name)
    try:
        with engine.stream("GET", f"/containers/{name}/archive", params={"path": "/"}) as response:
            yield response.iter_content(CHUNK)
    finally:
        remove(engine, name)


class LogWindow(NamedTuple):
    """The times are nanoseconds since 1970, with 0 for no bound. A negative `tail` is all."""

    follow: bool
    tail: int
    since: int
    until: int


def logs(engine: Engine, name: str, window: LogWindow, watch: Watch) -> Iterator[tuple[int, bytes, bytes]]:
    """Yields the stream's number, the time as Docker prints it, and the bytes."""
    wanted = {"stdout": 1, "stderr": 1, "timestamps": 1, "follow": int(window.follow), "tail": window.tail}
    bounds = {"since": window.since, "until": window.until}
    times = {key: f"{value // 10**9}.{value % 10**9:09}" for key, value in bounds.items() if value > 0}
    with engine.stream("GET", f"/containers/{name}/logs", watch=watch, params=wanted | times) as response:
        frames = as_file(response.iter_content(None))
        while len(head := frames.read(8)) == 8:
            stream, size = struct.unpack(">BxxxI", head)
            if stream > 2:
                raise Refused(500, frames.read(size).decode(errors="replace").strip())
            stamp, _, data = frames.read(size).partition(b" ")
            yield stream, stamp, data


def images_in_use(engine: Engine) -> set[str]:
    """By any container, sdocker's or not."""
    with engine.call() as client:
        return {container["ImageID"] for container in client.containers(all=True)}
