"""sdockerd's record of a container. containers/states.py says what the states mean."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any, Literal

from ..common.errors import SdockerError
from . import files, schema
from .run import Description
from .values import Metadata

State = Literal["starting", "running", "kept", "exited", "removed", "forgotten", "unknown"]
# What stays of an ended container until `rm` or the job's end. Each includes those before it.
Keep = Literal["nothing", "record", "log", "files"]


@dataclass(frozen=True)
class Details:
    plan: Description
    metadata: Metadata


@dataclass(frozen=True)
class Record:
    # The file's name.
    container: str
    job: int
    state: State
    keep: Keep = "nothing"
    # As the user knows it.
    id: str = ""
    name: str = ""
    step: str = ""
    step_cgroup: str = ""
    launch: str = ""
    # A spare of release 0.1 has no user.
    uid: int = -1
    user: str = ""
    image: str = ""
    image_id: str = ""
    # What lies under its files, as Image.files names that, and the directory that has its changes. A container of
    # release 0.1 has neither: Docker has its files.
    lower: str = ""
    directory: str = ""
    gpus: tuple[str, ...] = ()
    shim_pid: int = 0
    shim_birth: str = ""
    created_ns: int = 0
    started: str = ""
    ended: str = ""
    status: int = 0
    # For the audit log.
    result: str = ""
    # Details, parsed only on demand: a container can be ended whatever becomes of their form.
    raw_details: object = None
    version: int = 2

    def details(self) -> Details:
        try:
            return schema.load(Details, self.raw_details)
        except SdockerError:
            raise SdockerError(f"{self.name} was started by another release of sdocker", "start it again") from None


def read(data: bytes, is_removed: bool) -> Record:
    """Version 1 has no state, and tells a removed container by the record's directory."""
    table = files.parse(data)
    if table.get("version") == 1:
        table |= {"version": 2, "keep": _keep_of_version_1(table), "raw_details": _details_of_version_1(table)}
        table["state"] = "removed" if is_removed else _state_of_version_1(table)
    return files.load(Record, table)


def _keep_of_version_1(old: dict[str, Any]) -> Keep:
    if old.get("is_reusable"):
        return "files"
    if old.get("stays_in_docker"):
        return "log"
    return "record" if old.get("stays_known") else "nothing"


def _state_of_version_1(old: dict[str, Any]) -> State:
    if old.get("ended"):
        return "kept" if old.get("is_sealed") and old.get("is_reusable") else "exited"
    return "running" if old.get("shim_pid") and old.get("uid") != -1 else "starting"


def _details_of_version_1(old: dict[str, Any]) -> object:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        packed = json.loads(old["packed"])
        plan = packed["plan"]
        paths = [*plan["driver"]["devices"], *(path for device in plan["devices"] for path in device["files"])]
        added = {"route": plan["driver"]["route"], "device_files": [*dict.fromkeys(paths)]}
        return {"plan": plan | added, "metadata": packed["notes"]}
    return None
