"""Has Docker pull an image, with the user's login."""

import base64
import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..common.units import show_size
from ..plan import references
from ..plan.references import HUB, Reference
from ..wire.values import Login
from .api import Docker, Refused, Silent

RETRY_SECONDS = (1, 3)
REPORT_SECONDS = 2


def _headers(login: Login | None) -> dict[str, bytes]:
    if login is None:
        return {}
    server = "https://index.docker.io/v1/" if login.registry == HUB else login.registry
    secret = {"identitytoken": login.token} if login.token else {"password": login.password}
    credentials = {"serveraddress": server, "username": login.username, **secret}
    return {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(credentials).encode())}


def _events(docker: Docker, image: Reference, login: Login | None, stall_seconds: int) -> Iterator[dict[str, Any]]:
    """Yields the progress of a pull, and raises Refused if that fails or stalls."""
    stalled = Refused(504, f"nothing arrived for {stall_seconds} s")
    wanted = {"fromImage": image.repository, "tag": image.digest or image.tag or "latest"}
    events = docker.events("/images/create", params=wanted, headers=_headers(login), seconds=stall_seconds)
    latest: dict[object, object] = {}
    changed = time.monotonic()
    try:
        with contextlib.closing(events):
            for event in events:
                # The containerd store is not silent when nothing arrives: it repeats itself ten times a second.
                if latest.get(event.get("id")) != event:
                    latest[event.get("id")] = event
                    changed = time.monotonic()
                elif time.monotonic() > changed + stall_seconds:
                    raise stalled
                yield event
    except Silent:
        raise stalled from None


def _follow(image: Reference, events: Iterator[dict[str, Any]], progress: Callable[[str], None]) -> None:
    layers: dict[str, tuple[int, int]] = {}
    told = time.monotonic()
    for event in events:
        detail = event.get("progressDetail") or {}
        if event.get("status") == "Downloading":
            layers[event["id"]] = detail.get("current", 0), detail.get("total", 0)
        elif event.get("status") == "Download complete" and event["id"] in layers:
            size = max(layers[event["id"]])
            layers[event["id"]] = size, size
        if layers and time.monotonic() > told + REPORT_SECONDS:
            done, total = map(sum, zip(*layers.values(), strict=True))
            line = f"{image}: {show_size(done)} of {show_size(total)}"
            progress(f"{line}, unpacking" if done == total else line)
            told = time.monotonic()


def pull(
    docker: Docker, image: Reference, login: Login | None, stall_seconds: int, progress: Callable[[str], None]
) -> None:
    progress(f"pulling {image} on {os.uname().nodename}")
    for pause in (*RETRY_SECONDS, None):
        try:
            _follow(image, _events(docker, image, login, stall_seconds), progress)
            progress(f"pulled {image}")
            return
        except Refused as error:
            if pause is None or not re.search(r"toomanyrequests|\b429\b", error.explanation):
                raise references.pull_failure(image, error.explanation[:350]) from None
            progress(f"the registry is busy; trying again in {pause} s")
            time.sleep(pause)
