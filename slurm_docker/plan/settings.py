"""An image's settings, as its config has them."""

from collections.abc import Sequence
from typing import Any

from ..wire.values import Image


def entrypoint(words: Sequence[str]) -> tuple[str, ...]:
    """To Docker an empty word alone means no entrypoint. Beside others it is an argument."""
    return () if list(words) == [""] else tuple(words)


def of_config(name: str, image_id: str, settings: dict[str, Any]) -> Image:
    """`settings` is the config's `config`, which Docker calls `Config`."""
    return Image(
        name=name,
        id=image_id,
        env=dict(entry.split("=", 1) for entry in settings.get("Env") or [] if "=" in entry[1:]),
        entrypoint=entrypoint(settings.get("Entrypoint") or []),
        command=tuple(settings.get("Cmd") or []),
        workdir=settings.get("WorkingDir") or "",
        volumes=tuple(settings.get("Volumes") or []),
        stop_signal=settings.get("StopSignal") or "",
        user=settings.get("User") or "",
    )


def to_config(image: Image) -> dict[str, Any]:
    settings = {
        "Env": [f"{name}={value}" for name, value in image.env.items()],
        "Entrypoint": [*image.entrypoint],
        "Cmd": [*image.command],
        "WorkingDir": image.workdir,
        "Volumes": {path: {} for path in image.volumes},
        "StopSignal": image.stop_signal,
        "User": image.user,
    }
    return {key: value for key, value in settings.items() if value}
