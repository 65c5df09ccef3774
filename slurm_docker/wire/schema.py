"""Builds dataclasses from JSON or TOML values, accepting nothing that their types don't name."""

import types
import typing
from typing import Any, Literal, TypeVar

from ..common import frozen
from ..common.errors import SdockerError, suggest

T = TypeVar("T")
NAMES = {str: "a string", int: "a whole number", bool: "true or false"}


def load(kind: type[T], value: object, where: str = "") -> T:
    return typing.cast(T, _load(kind, value, where))


def _wrong(where: str, value: object, wanted: str) -> SdockerError:
    return SdockerError(f"{where or 'the message'} must be {wanted}, not {repr(value)[:80]}")


def _load(kind: Any, value: object, where: str) -> object:
    origin, parts = (None, ()) if kind in NAMES else (typing.get_origin(kind), typing.get_args(kind))
    if origin is types.UnionType:
        return None if value is None else _load(parts[0], value, where)
    if origin is Literal:
        if not isinstance(value, str) or value not in parts:
            raise _wrong(where, value, "one of " + ", ".join(parts))
        return value
    if origin is tuple:
        if not isinstance(value, list) or (parts[-1] is not ... and len(parts) != len(value)):
            raise _wrong(where, value, "a list")
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        return tuple(_load(part, item, where) for part, item in zip(kinds, value, strict=True))
    if origin is dict or frozen.is_record(kind):
        if not isinstance(value, dict):
            raise _wrong(where, value, "a table")
        prefix = f"{where}." if where else ""
        if origin is dict:
            return {_load(str, key, where): _load(parts[1], item, prefix + key) for key, item in value.items()}
        return _load_fields(kind, value, prefix)
    if type(value) is not kind:
        raise _wrong(where, value, NAMES[kind])
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise _wrong(where, value, "smaller")
    if isinstance(value, str) and not _is_os_text(value):
        raise _wrong(where, value, "text without NUL characters")
    return value


def _is_os_text(text: str) -> bool:
    try:
        return b"\0" not in text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False


def _load_fields(kind: Any, table: dict[str, object], prefix: str) -> object:
    fields = kind.__annotations__
    for key in table:
        if key not in fields:
            raise SdockerError(
                f"unknown key {prefix}{key[:80]}", suggest(key[:80], [*fields], f"known: {', '.join(fields)}")
            )
    for name in frozen.required(kind):
        if name not in table:
            raise SdockerError(f"{prefix}{name} is missing")
    return kind(**{key: _load(fields[key], value, prefix + key) for key, value in table.items()})
