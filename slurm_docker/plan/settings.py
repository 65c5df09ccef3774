"""An image's or a container's settings, as Docker writes them."""

import re
from collections.abc import Sequence
from typing import Any

from ..common.errors import SdockerError
from ..common.units import parse_size
from ..wire.values import HealthCheck, Image, Metadata

SECOND = 10**9
DEFAULT_CHECK = HealthCheck((), 3, 30 * SECOND, 30 * SECOND, 0, 5 * SECOND)
# Each number of a health check, by its name in Docker.
CHECK_NUMBERS = {
    "Interval": "interval",
    "Timeout": "timeout",
    "StartPeriod": "start_period",
    "StartInterval": "start_interval",
    "Retries": "retries",
}


def entrypoint(words: Sequence[str]) -> tuple[str, ...]:
    """To Docker an empty word alone means no entrypoint. Beside others it is an argument."""
    return () if list(words) == [""] else tuple(words)


def health_check(settings: dict[str, Any]) -> HealthCheck:
    """Reads Docker's `Healthcheck`."""
    numbers = {field: settings.get(name) or 0 for name, field in CHECK_NUMBERS.items()}
    return HealthCheck(tuple(settings.get("Test") or ()), **numbers)


def health_settings(check: HealthCheck) -> dict[str, Any]:
    """Writes Docker's `Healthcheck`."""
    settings = {"Test": [*check.test]} | {name: getattr(check, field) for name, field in CHECK_NUMBERS.items()}
    return {key: value for key, value in settings.items() if value}


def merged_check(own: HealthCheck, below: HealthCheck) -> HealthCheck:
    return health_check(health_settings(below) | health_settings(own))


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
        exposed=tuple(settings.get("ExposedPorts") or []),
        user=settings.get("User") or "",
        health_check=health_check(settings.get("Healthcheck") or {}),
    )


def to_config(image: Image) -> dict[str, Any]:
    settings = {
        "Env": [f"{name}={value}" for name, value in image.env.items()],
        "Entrypoint": [*image.entrypoint],
        "Cmd": [*image.command],
        "WorkingDir": image.workdir,
        "Volumes": {path: {} for path in image.volumes},
        "StopSignal": image.stop_signal,
        "ExposedPorts": {port: {} for port in image.exposed},
        "User": image.user,
        "Healthcheck": health_settings(image.health_check),
    }
    return {key: value for key, value in settings.items() if value}


def log_size(options: dict[str, str]) -> int:
    """Returns the bytes that Docker's log options let a log keep."""
    if unknown := options.keys() - {"max-size", "max-file"}:
        raise SdockerError(f"the log option {min(unknown)[:80]} is not supported", "there are max-size and max-file")
    if not re.fullmatch(r"[1-9][0-9]{0,3}", count := options.get("max-file", "1")):
        raise SdockerError(f"the log option max-file={count[:80]}: not a number of files", "write 3")
    if "max-size" not in options:
        return Metadata().log_size
    return max(parse_size(options["max-size"], "the log option max-size"), 1) * int(count)
