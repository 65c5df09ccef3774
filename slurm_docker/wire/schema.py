"""Builds the classes of this package from JSON or TOML values, accepting no value that their types don't name.

msgspec, cattrs and pydantic do this too, but every task would have to import them: see docs/performance.md.
"""

import functools
import json
import types
import typing
from collections.abc import Sized
from typing import Annotated, Any, Literal, TypeVar

from ..common.errors import SdockerError, suggest

T = TypeVar("T")
SCALARS = {
    str: "a string",
    int: "a whole number",
    float: "a number with a fraction",
    bool: "true or false",
    type(None): "empty",
}


def load(kind: type[T], value: object) -> T:
    """For stored files and sdockerd's answers. Unknown keys are a later release's, and are passed over."""
    return typing.cast(T, _Loader(strict=False).any(kind, value, ""))


def load_strictly(kind: type[T], value: object) -> T:
    """For requests and the policy. Refuses unknown keys, and more entries than `Annotated[..., LIMIT]` allows."""
    return typing.cast(T, _Loader(strict=True).any(kind, value, ""))


def check_limits(record: object) -> None:
    """Holds a request that was never sent to the limits that `load_strictly` would."""
    kind: Any = type(record)
    for name, limit in _limits(kind).items():
        _check_length(getattr(record, name) or (), limit, name)
    for value in vars(record).values():
        if hasattr(value, "__dict__"):
            check_limits(value)


@functools.cache
def _limits(kind: type) -> dict[str, int]:
    fields = kind.__annotations__.items()
    return {name: each.__metadata__[0] for name, each in fields if hasattr(each, "__metadata__")}


def _check_length(entries: Sized, limit: int, name: str) -> None:
    if len(entries) > limit:
        what = name.replace("_", " ")
        raise SdockerError(f"the request has {len(entries)} {what}, and the limit is {limit}", "give fewer at a time")


def encode(value: object) -> bytes:
    return json.dumps(value, default=vars).encode()


def dump(value: object) -> Any:
    """Returns it as lists, tables and scalars, which `load` takes."""
    return json.loads(encode(value))


def _wrong(where: str, value: object, wanted: str) -> SdockerError:
    return SdockerError(f"{where or 'the message'} must be {wanted}, not {repr(value)[:80]}")


def _is_os_text(text: str) -> bool:
    try:
        return b"\0" not in text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False


def _scalar(kind: type, value: object, where: str) -> object:
    if type(value) is not kind:
        raise _wrong(where, value, SCALARS[kind])
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise _wrong(where, value, "smaller")
    if isinstance(value, str) and not _is_os_text(value):
        raise _wrong(where, value, "text without NUL characters")
    return value


def _choice(choices: tuple[str, ...], value: object, where: str) -> object:
    if not isinstance(value, str) or value not in choices:
        raise _wrong(where, value, "one of " + ", ".join(choices))
    return value


def _table(value: object, where: str) -> tuple[dict[str, object], str]:
    """Returns the table, and what goes before its keys' names in a message."""
    if not isinstance(value, dict):
        raise _wrong(where, value, "a table")
    return value, f"{where}." if where else ""


def _is_usual(value: object, default: object) -> bool:
    """Most fields of a message have their defaults, and those need no check."""
    return default == () if value == [] else type(value) is type(default) and value == default


class _Loader:
    def __init__(self, strict: bool) -> None:
        self.strict = strict

    def any(self, kind: Any, value: object, where: str) -> object:
        if kind in SCALARS:
            return _scalar(kind, value, where)
        if type(kind) is type:
            return value if kind is object else self._record(kind, value, where)
        origin = typing.get_origin(kind)
        parts = typing.get_args(kind)
        if origin in (types.UnionType, typing.Union):
            return None if value is None else self.any(parts[0], value, where)
        if origin is Literal:
            return _choice(parts, value, where)
        readers: dict[object, Any] = {Annotated: self._limited, tuple: self._tuple, dict: self._dict}
        return readers[origin](parts, value, where)

    def _limited(self, parts: tuple[Any, ...], value: object, where: str) -> object:
        kind, limit = parts
        if self.strict and isinstance(value, list | dict):
            _check_length(value, limit, where.rpartition(".")[2])
        return self.any(kind, value, where)

    def _tuple(self, parts: tuple[Any, ...], value: object, where: str) -> object:
        if not isinstance(value, list) or (parts[-1] is not ... and len(parts) != len(value)):
            raise _wrong(where, value, "a list")
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        return tuple(self.any(kind, item, where) for kind, item in zip(kinds, value, strict=True))

    def _dict(self, parts: tuple[Any, ...], value: object, where: str) -> object:
        table, prefix = _table(value, where)
        return {_scalar(str, key, where): self.any(parts[1], item, prefix + key) for key, item in table.items()}

    def _record(self, kind: Any, value: object, where: str) -> object:
        table, prefix = _table(value, where)
        fields = kind.__annotations__
        for key in table:
            if self.strict and key not in fields:
                hint = suggest(key[:80], [*fields], f"known: {', '.join(fields)}")
                raise SdockerError(f"unknown key {prefix}{key[:80]}", hint)
        for name in fields:
            # A default stands in the class under its field's name.
            if name not in table and not hasattr(kind, name):
                raise SdockerError(f"{prefix}{name} is missing")
        usual = vars(kind)
        wanted = (key for key, item in table.items() if key in fields and not _is_usual(item, usual.get(key, ...)))
        return kind(**{key: self.any(fields[key], table[key], prefix + key) for key in wanted})
