"""The instructions of `--change`, applied to an image's settings."""

import json
import posixpath
import shlex
import string
from typing import Any

from ..common.errors import SdockerError

KNOWN = "CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME and WORKDIR"


def _listed(text: str) -> list[str] | None:
    """Returns the words of a command in JSON form, or None if it has another."""
    try:
        words = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else None


def _pairs(text: str, env: dict[str, str]) -> dict[str, str]:
    first, _, rest = text.partition(" ")
    words = shlex.split(text) if "=" in first else [f"{first}={rest.strip()}"]
    if not all("=" in word[1:] for word in words) or not (rest or "=" in first):
        raise ValueError("write NAME=VALUE")
    return {name: string.Template(value).safe_substitute(env) for name, value in (word.split("=", 1) for word in words)}


def _changed(settings: dict[str, Any], word: str, text: str) -> dict[str, Any]:
    env, listed = dict(entry.partition("=")[::2] for entry in settings.get("Env") or ()), _listed(text)
    if word in ("CMD", "ENTRYPOINT"):
        return {word.capitalize(): ["/bin/sh", "-c", text] if listed is None else listed}
    if word == "ENV":
        return {"Env": [f"{name}={value}" for name, value in (env | _pairs(text, env)).items()]}
    if word == "LABEL":
        return {"Labels": (settings.get("Labels") or {}) | _pairs(text, env)}
    if word == "EXPOSE":
        ports: dict[str, object] = {port if "/" in port else f"{port}/tcp": {} for port in text.split()}
        return {"ExposedPorts": (settings.get("ExposedPorts") or {}) | ports}
    if word == "VOLUME":
        return {"Volumes": (settings.get("Volumes") or {}) | {path: {} for path in listed or text.split()}}
    if word == "WORKDIR":
        return {"WorkingDir": posixpath.normpath(posixpath.join(settings.get("WorkingDir") or "/", text))}
    if word in ("USER", "STOPSIGNAL"):
        return {"User" if word == "USER" else "StopSignal": text}
    raise ValueError(f"it takes {KNOWN}")


def apply(settings: dict[str, Any], instructions: tuple[str, ...]) -> dict[str, Any]:
    for line in (line for each in instructions for line in each.splitlines() if line.strip()):
        word, text = [*line.split(None, 1), ""][:2]
        try:
            if not text:
                raise ValueError("write an instruction and its value, as in a Dockerfile")
            settings = settings | _changed(settings, word.upper(), text.strip())
        except ValueError as error:
            raise SdockerError(f"--change {line[:200]!r} can't be applied", str(error)) from None
    return settings
