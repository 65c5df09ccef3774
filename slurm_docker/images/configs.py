"""An image's config, which is OCI's JSON."""

import contextlib
import datetime
import json
from collections.abc import Sequence
from typing import Any

from ..common.errors import SdockerError
from ..common.units import architecture
from ..plan import settings
from ..wire import schema
from ..wire.values import Image
from . import archives
from .tree import DAMAGED


def checked_config(text: bytes) -> dict[str, Any]:
    try:
        config = dict(json.loads(text))
        schema.load(tuple[str, ...], config["rootfs"].setdefault("diff_ids", []) or [])
        schema.load(Image, schema.dump(settings.of_config("", "", config.get("config") or {})))
    except (*archives.DAMAGE, SdockerError):
        raise SdockerError("the image's config is malformed", DAMAGED) from None
    platform = f"{config.get('os') or 'linux'}/{config.get('architecture') or architecture()}"
    if platform != f"linux/{architecture()}":
        hint = f"use one that was built with --platform linux/{architecture()}"
        raise SdockerError(f"the image is for {platform[:80]}, and this node is linux/{architecture()}", hint)
    return config


def created(config: dict[str, Any]) -> int:
    with contextlib.suppress(ValueError):
        stamp = str(config.get("created"))
        zone = stamp[-6:] if stamp[-6:-5] in ("+", "-") else "+00:00"
        return int(datetime.datetime.fromisoformat(stamp[:19] + zone).timestamp())
    return 0


def stamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat().replace("+00:00", "Z")


def new_config(image: Image, layers: Sequence[str], seconds: float) -> dict[str, Any]:
    return {
        "architecture": architecture(),
        "os": "linux",
        "created": stamp(seconds),
        "config": settings.to_config(image),
        "rootfs": {"type": "layers", "diff_ids": [*layers]},
    }
