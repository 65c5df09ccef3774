"""The file in which sdockerd publishes the node's GPUs, so that a new keeper need not ask NVML."""

import json
import time

from ..common.errors import SdockerError
from ..wire import schema, sdockerd
from ..wire.driver import Inventory
from ..wire.site import INVENTORY, PublishInventory
from . import inventory

# A GPU can come back without any other sign, so an inventory with a lost one is kept only for this long.
LOST_SECONDS = 30


def _fingerprint() -> str:
    return repr(inventory.fingerprint())


def describe(seconds: int) -> bytes:
    """Asks NVML, and returns what the file should hold."""
    marks = _fingerprint()
    found = inventory.query(seconds)
    return schema.encode({"version": 1, "fingerprint": marks, "time": time.time(), "inventory": found})


def _read() -> tuple[Inventory, bool]:
    """Returns the file's inventory, and whether it still holds."""
    with open(INVENTORY, "rb") as file:
        table = json.load(file)
    found = schema.load(Inventory, table["inventory"])
    has_expired = any(gpu.is_lost for gpu in found.gpus) and time.time() > table["time"] + LOST_SECONDS
    return found, table["fingerprint"] == _fingerprint() and not has_expired


def current() -> Inventory | None:
    """Returns None if there is no file, or if the driver or a GPU has changed since it was written."""
    try:
        found, holds = _read()
    except (OSError, ValueError, KeyError, SdockerError):
        return None
    return found if holds else None


def latest() -> Inventory:
    """Returns what was just published. NVML may itself have changed the fingerprint, by making device files."""
    return _read()[0]


def of_site() -> Inventory | None:
    """Returns the node's GPUs as NVML sees them outside any device filter, or None without sdockerd."""
    if not sdockerd.is_installed():
        return None
    if known := current():
        return known
    sdockerd.ask(PublishInventory())
    return latest()
