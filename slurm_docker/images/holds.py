"""Finds the layers of an image in the node's Docker, and keeps them there while containers use them.

Docker knows nothing of those containers' images, so an admin's `rmi` or prune would delete the files under them.
"""

import contextlib
import hashlib
import json
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..common import streams
from ..common.errors import SdockerError
from ..common.units import architecture
from ..plan.references import PRIVATE
from ..privileged.process import Process
from ..runtime import containers, images
from ..runtime.api import OWN_CONTAINERD, Engine

REPOSITORY, PREFIX = f"{PRIVATE}/hold", "sdocker-hold-"
# Docker stacks no more than 125, with two of its own and one of ours.
MAX_LAYERS = 120


class Held(NamedTuple):
    # The top one first.
    layers: tuple[str, ...]
    is_intact: Callable[[], bool]


def _digits(image_id: str) -> str:
    return image_id.rpartition(":")[2]


def _original(engine: Engine, image_id: str) -> images.Stored:
    if stored := images.find(engine, image_id):
        return stored
    raise SdockerError("the image was removed from the node just as it was needed", "try again")


def _diff_ids(stored: images.Stored) -> list[str]:
    return [*(stored.details["RootFS"].get("Layers") or ())]


def _directories(stored: images.Stored) -> list[str]:
    data = stored.details["GraphDriver"].get("Data") or {}
    return [*filter(None, [data.get("UpperDir"), *data.get("LowerDir", "").split(":")])]


def _load_masked(engine: Engine, original: images.Stored, tag: str) -> None:
    """An image that has the original's layers under one that deletes everything. Docker reads no layer that it has."""
    names = {name for directory in _directories(original) for name in os.listdir(directory)}
    mask = b"".join(chunk for name in sorted(names) for chunk in streams.file_entry(f".wh.{name}", b""))
    mask += streams.TAR_END
    below = _diff_ids(original)
    rootfs = {"type": "layers", "diff_ids": [*below, f"sha256:{hashlib.sha256(mask).hexdigest()}"]}
    config = {"architecture": architecture(), "os": "linux", "comment": original.image.id, "rootfs": rootfs}
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": [*["absent"] * len(below), "mask.tar"]}]
    files = {
        "mask.tar": mask,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    archive = [chunk for name, content in files.items() for chunk in streams.file_entry(name, content)]
    images.load(engine, streams.gathered([*archive, streams.TAR_END]))


def _birth(pid: int) -> str:
    with contextlib.suppress(OSError), contextlib.closing(Process(pid)) as process:
        return process.birth()
    return ""


def _masked_tag(image_id: str) -> str:
    return f"{REPOSITORY}:{_digits(image_id)}"


def _in_classic_store(engine: Engine, image_id: str, shim: str) -> Held | None:
    """Only a running container outlasts every prune. This one's files are masked, so runc sees none of the image's."""
    tag, name = _masked_tag(image_id), f"{PREFIX}{_digits(image_id)[:12]}"
    if (masked := images.find(engine, tag)) is None:
        original = _original(engine, image_id)
        if len(_diff_ids(original)) > MAX_LAYERS:
            return None
        _load_masked(engine, original, tag)
        masked = _original(engine, tag)
    pid = containers.keep_running(engine, name, tag, shim)
    birth = _birth(pid)
    return Held(tuple(_directories(masked)[1:]), lambda: bool(birth) and _birth(pid) == birth)


def _snapshots(engine: Engine, *words: str) -> str:
    """What `ctr snapshots` prints, or nothing if it fails."""
    address = OWN_CONTAINERD if os.path.exists(OWN_CONTAINERD) else "/run/containerd/containerd.sock"
    argv = ["ctr", f"--address={address}", "--namespace=moby", "snapshots", "--snapshotter=overlayfs", *words]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            argv, capture_output=True, text=True, timeout=engine.config.timeout_seconds, check=True
        ).stdout
    return ""


def _chain_id(diff_ids: Sequence[str]) -> str:
    chain = ""
    for diff_id in diff_ids:
        chain = f"sha256:{hashlib.sha256(f'{chain} {diff_id}'.encode()).hexdigest()}" if chain else diff_id
    return chain


def _in_containerd_store(engine: Engine, image_id: str) -> Held | None:
    """containerd keeps the snapshots under a view, whatever becomes of their image."""
    key = f"{PREFIX}{_digits(image_id)}"
    if not (mounts := _snapshots(engine, "mounts", "/", key)):
        _snapshots(engine, "view", key, _chain_id(_diff_ids(_original(engine, image_id))))
        mounts = _snapshots(engine, "mounts", "/", key)
    layers = tuple(re.findall(r"/[^\s:=]+/snapshots/[0-9]+/fs", mounts))
    return Held(layers, lambda: os.path.isdir(layers[0])) if layers else None


def take(engine: Engine, image_id: str, shim: str) -> Held | None:
    """None if Docker's store doesn't show its layers. It finds a hold that an earlier sdockerd took."""
    if engine.has_containerd_store():
        return _in_containerd_store(engine, image_id)
    return _in_classic_store(engine, image_id, shim) if engine.info()["Driver"] == "overlay2" else None


def layers(engine: Engine, image_id: str) -> tuple[str, ...] | None:
    """As `take` finds them, but without waiting for a container to start."""
    if engine.has_containerd_store():
        held = _in_containerd_store(engine, image_id)
        return held and held.layers
    if engine.info()["Driver"] != "overlay2":
        return None
    if original := images.find(engine, image_id):
        return tuple(_directories(original)) if len(_diff_ids(original)) <= MAX_LAYERS else None
    return tuple(_directories(_original(engine, _masked_tag(image_id)))[1:])


def release(engine: Engine, image_id: str) -> None:
    if engine.has_containerd_store():
        _snapshots(engine, "remove", f"{PREFIX}{_digits(image_id)}")
    else:
        containers.remove(engine, f"{PREFIX}{_digits(image_id)[:12]}")
        images.remove(engine, _masked_tag(image_id), force=True)


def remove_unstarted(engine: Engine) -> None:
    """An sdockerd that ends halfway through `take` leaves such a container. Don't call this while `take` may run."""
    for name in containers.names(engine, status="created"):
        if re.fullmatch(rf"{PREFIX}[0-9a-f]{{12}}", name):
            containers.remove(engine, name)


def taken(engine: Engine) -> set[str]:
    """The IDs of the images that are held."""
    if engine.has_containerd_store():
        text = _snapshots(engine, "list").replace(PREFIX, f"{REPOSITORY}:")
    else:
        text = " ".join(tag for entry in images.listing(engine) for tag in entry["RepoTags"])
    return {f"sha256:{digits}" for digits in re.findall(rf"{re.escape(REPOSITORY)}:([0-9a-f]{{64}})", text)}
