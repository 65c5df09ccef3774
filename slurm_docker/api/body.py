"""Reads the JSON of a request as Go does: a key's case doesn't matter, and null stands for any type's zero."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ..common.units import as_os_text
from .http import REAL_DOCKER, BadRequest

T = TypeVar("T")
KINDS = {str: "a string", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


def is_empty(value: object) -> bool:
    """Clients send most fields whether they are set or not."""
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    return not value


def checked(value: object, kind: type[T], name: str) -> T:
    if value is None:
        return kind()
    if type(value) is not kind:
        raise BadRequest(f"{name} must be {KINDS[kind]}, not {str(value)[:40]}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise BadRequest(f"{name} has more than 64 bits")
    if isinstance(value, str) and ("\0" in value or not _is_unicode(value)):
        raise BadRequest(f"{name} has a NUL, or is not Unicode")
    result: Any = as_os_text(value) if isinstance(value, str) else value
    return result  # type: ignore[no-any-return]


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


class Fields:
    """An object whose fields must all be read, unless they are empty. `finish` refuses the others."""

    def __init__(self, value: object, name: str = "") -> None:
        self.name = name
        self.given: Mapping[str, Any] = checked(value, dict, name or "the body")
        self._unread = {key.lower(): key for key in self.given}
        self._values = {key.lower(): each for key, each in self.given.items()}

    def path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def raw(self, key: str) -> Any:
        self._unread.pop(key.lower(), None)
        return self._values.get(key.lower())

    def text(self, key: str) -> str:
        return checked(self.raw(key), str, self.path(key))

    def number(self, key: str) -> int:
        return checked(self.raw(key), int, self.path(key))

    def flag(self, key: str) -> bool:
        return checked(self.raw(key), bool, self.path(key))

    def texts(self, key: str) -> list[str]:
        """As in Docker, one string may stand for a list of one."""
        value = self.raw(key)
        values = [value] if isinstance(value, str) else checked(value, list, self.path(key))
        return [checked(each, str, self.path(key)) for each in values]

    def table(self, key: str) -> dict[str, Any]:
        given = checked(self.raw(key), dict, self.path(key))
        return {checked(name, str, self.path(key)): value for name, value in given.items()}

    def text_table(self, key: str) -> dict[str, str]:
        return {name: checked(value, str, self.path(key)) for name, value in self.table(key).items()}

    def part(self, key: str) -> "Fields":
        return Fields(self.raw(key), self.path(key))

    def parts(self, key: str) -> list["Fields"]:
        return [Fields(each, self.path(key)) for each in checked(self.raw(key), list, self.path(key))]

    def finish(self, *accepted: str) -> None:
        """`accepted` are the fields that hold anyway, or only describe."""
        for key in accepted:
            self.raw(key)
        if left := [self.path(key[:60]) for key in self._unread.values() if not is_empty(self.given[key])]:
            raise BadRequest(f"sdocker does not support {', '.join(left[:10])}", f"leave it out; {REAL_DOCKER}")
