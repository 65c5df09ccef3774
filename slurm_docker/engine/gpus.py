"""The engine's hook, in place of NVIDIA's. It gives a container GPUs of the job's, and the driver as `run` does."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..common import syscalls
from ..common.errors import SdockerError
from ..common.forks import doing, forbid_imports
from ..plan import requirements
from ..rootfs.fitting import Files
from ..rootfs.targets import Targets, tree_of
from ..wire import files
from ..wire.driver import Attachment
from ..wire.operations import EngineGpus
from ..wire.values import Gpu, Mount
from .settings import HOOK


def chosen(gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """Returns the GPUs that the variables of NVIDIA's hook name. A number counts the job's GPUs."""
    found = []
    for name in (env.get("DOCKER_RESOURCE_GPU") or env.get("NVIDIA_VISIBLE_DEVICES", "")).split(","):
        named = [
            gpu
            for index, gpu in enumerate(gpus)
            if name in ("all", str(index)) or (len(name) > 4 and gpu.uuid.startswith(name))
        ]
        if not named and name not in ("", "all", "none", "void"):
            cause = f"{name[:80]} is not among this job's {len(gpus)} GPUs, which are numbered from 0"
            raise SdockerError(cause if gpus else "this job has no GPUs", "ask Slurm for more with --gres")
        found += named
    return found


class OwnFiles(Files):
    def cover(self, path: str, text: str | None = None) -> None:
        """The container's /dev may be the node's, so there is no place for a file that is not among its changes."""
        self._write(path, os.fsencode(text or ""))


def _fit(planned: EngineGpus, gpus: Sequence[Gpu], pid: int, bundle: str, root: str) -> None:
    # A container may have been given the hook twice.
    has_driver = os.path.exists(mark := f"{bundle}/driver-{pid}")
    if not has_driver:
        os.mknod(mark)
    devices = dict.fromkeys([*planned.devices, *(path for gpu in gpus for path in (*gpu.files, *gpu.drm))])
    nodes = [Attachment(Mount("bind", path, path), is_device=True) for path in devices]
    trees = {each.mount.target: tree_of(each) for each in (*planned.driver.attachments, *nodes)}
    forbid_imports()
    syscalls.enter_namespace(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
    os.chroot(os.path.join(bundle, root))
    os.chdir("/")
    targets = Targets(trees)
    for path in (path for path in devices if not os.path.exists(path)):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.mknod(path)
        targets.attach(path, path)
    if not has_driver:
        OwnFiles(targets).driver(planned.driver, "the image")


def _config(bundle: str) -> Any:
    with open(f"{bundle}/config.json") as file:
        return json.load(file)


def _add_hook(bundle: str, program: str) -> None:
    config = _config(bundle)
    config["hooks"] = hooks = config.get("hooks") or {}
    hooks["prestart"] = [*(hooks.get("prestart") or ()), {"path": program, "args": [HOOK, "prestart"]}]
    with open(f"{bundle}/config.json", "w") as file:
        json.dump(config, file)


def _run(path: str, action: str, words: Sequence[str]) -> None:
    if action == "add":
        _add_hook(words[0], f"{os.path.dirname(path)}/bin/{HOOK}")
        return
    with open(path, "rb") as file:
        planned = files.read(EngineGpus, file.read())
    state = json.load(sys.stdin)
    config = _config(state["bundle"])
    env = dict(entry.partition("=")[::2] for entry in config["process"].get("env") or ())
    gpus = [] if action == "driver" else chosen(planned.gpus, env)
    if gpus or action == "driver":
        # With CDI, the container has its GPUs' files already.
        paths = {each["path"] for each in config["linux"].get("devices") or ()}
        given = gpus or [gpu for gpu in planned.gpus if {*gpu.files} <= paths]
        requirements.check(env, "the image", planned.driver.version, planned.cuda_version, given)
        with doing("give the container its GPUs"):
            _fit(planned, gpus, state["pid"], state["bundle"], config["root"]["path"])


def main() -> None:
    """Its arguments are gpus.json, and `prestart`, `driver`, or `add` with a bundle."""
    try:
        _run(sys.argv[1], sys.argv[2], sys.argv[3:])
    except SdockerError as error:
        sys.exit(f"sdocker: {error.message}; {error.hint}")
