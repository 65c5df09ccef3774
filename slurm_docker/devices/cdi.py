"""Reads CDI specs, and checks them against the live devices."""

import contextlib
import functools
import glob
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..plan.model import Device, Edits
from ..wire.values import Gpu
from . import edits as editing

KIND = "nvidia.com/gpu"
DIRECTORIES = ("/etc/cdi", "/var/run/cdi")
MALFORMED = (KeyError, TypeError, AttributeError, ValueError)


class Unusable(Exception):
    """Why a route can't be taken."""


@functools.lru_cache(maxsize=16)
def _parse(path: str, _changed: int) -> Any:
    with open(path, "rb") as file:
        if path.endswith(".json"):
            return json.load(file)
        # It would add a tenth to the start of every keeper that is no fork of sdockerd.
        import yaml

        try:
            return yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except yaml.YAMLError as error:
            raise ValueError(error) from None


def _read(directory: str) -> tuple[list[Any], list[str]]:
    """Returns a directory's specs, and what is wrong with each file that is passed over, as Docker passes it over."""
    specs = []
    faults = []
    for path in sorted(glob.glob(f"{directory}/*.json") + glob.glob(f"{directory}/*.yaml")):
        try:
            spec = _parse(path, os.stat(path).st_ctime_ns)
            if not spec["kind"] or not all(entry["name"] != "" for entry in spec["devices"]):
                raise ValueError("its kind or a device's name is empty")
            specs.append(spec)
        except (KeyError, TypeError):
            faults.append(f"{path} is not a CDI spec with a kind and named devices")
        except (OSError, ValueError) as error:
            faults.append(f"can't read {path}: {' '.join(str(error).split())}")
    return specs, faults


def _specs(directory: str, kind: str = KIND) -> list[Any]:
    return [spec for spec in _read(directory)[0] if spec["kind"] == kind]


def _faults(directories: Sequence[str]) -> list[str]:
    return [fault for directory in directories for fault in _read(directory)[1]]


def _edits(directories: Sequence[str], gpu: Gpu) -> list[Any]:
    # As in Docker, a later directory wins, and a tie within one is a conflict.
    for directory in reversed(directories):
        matches = [
            (spec, entry) for spec in _specs(directory) for entry in spec["devices"] if entry["name"] == gpu.uuid
        ]
        if len(matches) > 1:
            raise Unusable(f"two specs in {directory} name {gpu.uuid}")
        if matches:
            return [part.get("containerEdits") or {} for part in matches[0]]
    raise Unusable("; ".join([f"no spec in {' or '.join(directories)} names {gpu.uuid}", *_faults(directories)]))


def _live_path(node: Any) -> str:
    path: str = node["path"]
    if node.get("hostPath", path) != path or not os.path.exists(path):
        raise Unusable(f"the spec is stale: {path} is gone or renamed")
    if node.get("major") and os.makedev(node["major"], node.get("minor", 0)) != os.stat(path).st_rdev:
        raise Unusable(f"the spec is stale: {path} has other device numbers now")
    return path


def _live_nodes(edits: Any, for_docker: bool) -> list[str]:
    # sdocker itself passes them over: the task's devices open with the task's groups.
    if for_docker and edits.get("additionalGids"):
        raise Unusable("the spec would add groups to the caller's")
    for mount in edits.get("mounts") or []:
        if mount["hostPath"].startswith("/") and not os.path.exists(mount["hostPath"]):
            raise Unusable(f"the spec is stale: {mount['hostPath']} is gone")
    return [_live_path(node) for node in edits.get("deviceNodes") or []]


def _check_nodes(paths: Sequence[str], gpu: Gpu) -> None:
    """Raises unless the spec gives what this GPU needs, and no other GPU's files."""
    # The driver's monitor and config capabilities are 1 and 2, and belong to no instance.
    cards = {path for path in paths if re.fullmatch(r"/dev/nvidia(-caps/nvidia-cap(?![12]$))?[0-9]+", path)}
    if cards != {*gpu.files}:
        raise Unusable(f"the spec is stale: {gpu.uuid} is {', '.join(gpu.files)} now")
    strangers = {path for path in paths if path.startswith("/dev/dri/")} - {*gpu.drm}
    if strangers and not gpu.caps:
        raise Unusable(f"the spec is stale: {min(strangers)} is not {gpu.uuid}'s now")
    if "/dev/nvidia-uvm" not in paths:
        raise Unusable("the spec lacks /dev/nvidia-uvm, without which CUDA fails")


class Specs(NamedTuple):
    directories: Sequence[str]
    # In direct mode Docker applies them, with their hooks.
    for_docker: bool = False

    def unreadable(self) -> list[str]:
        """Says what is wrong with each file that is passed over."""
        return _faults(self.directories)

    def _edits(self, parts: Sequence[Any]) -> Edits:
        try:
            return editing.of_spec(parts)
        except ValueError:
            if self.for_docker:
                return Edits()
            raise

    def of_gpus(self, gpus: Sequence[Gpu]) -> tuple[tuple[str, ...], Edits]:
        """Returns the device files that the spec gives for these GPUs, and its other edits."""
        if not self.directories:
            raise Unusable("Docker has CDI switched off")
        nodes = []
        parts = []
        try:
            for gpu in gpus:
                own = _edits(self.directories, gpu)
                paths = [path for part in own for path in _live_nodes(part, self.for_docker)]
                _check_nodes(paths, gpu)
                nodes += paths
                parts += [part for part in own if part not in parts]
            return tuple(dict.fromkeys(nodes)), self._edits(parts)
        except MALFORMED as error:
            raise Unusable(f"the spec is malformed ({error!r})") from None

    def of_kind(self, kind: str) -> list[tuple[Device, list[str]]]:
        """Returns each device that isn't stale, with those of its files that are its own and not the kind's."""
        found: dict[str, tuple[Device, list[str]]] = {}
        for directory in self.directories:
            with contextlib.suppress(*MALFORMED):
                for spec, entry in [(each, entry) for each in _specs(directory, kind) for entry in each["devices"]]:
                    name = f"{kind}={entry['name']}"
                    parts = [part.get("containerEdits") or {} for part in (spec, entry)]
                    found.pop(name, None)
                    with contextlib.suppress(Unusable, ValueError):
                        common, own = (_live_nodes(part, self.for_docker) for part in parts)
                        found[name] = Device(kind, name, (*own, *common), True, self._edits(parts)), own
        return [*found.values()]


def unmet_hooks(devices: Sequence[Device]) -> tuple[str, ...]:
    """Returns a warning for each hook of these devices whose work sdocker doesn't do itself."""
    hooks = {hook: each.kind for each in devices for hook in each.edits.hooks if hook not in editing.KNOWN_HOOKS}
    return tuple(f"the hook {hook} of {kind}'s CDI spec is not run" for hook, kind in hooks.items())
