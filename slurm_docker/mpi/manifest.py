"""Reads Kubernetes YAML so that no field goes unnoticed: each is used, warned about, or refused."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import yaml

from ..common.errors import SdockerError, suggest

MAX_BYTES = 1024 * 1024
SUFFIXES = {"": Decimal(1), "m": Decimal("0.001")} | {
    name: Decimal(base) ** power
    for base, names in ((1000, "k M G T P"), (1024, "Ki Mi Gi Ti Pi"))
    for power, name in enumerate(names.split(), 1)
}


class _TextLoader(yaml.SafeLoader):
    """Keeps scalars as they were typed: YAML would turn 1.10 into 1.1, and `no` into False."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [entry for entry in entries if entry[0].endswith((":null", ":merge"))]
        for start, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def documents(data: bytes) -> list[Any]:
    if len(data) > MAX_BYTES:
        raise SdockerError("the file is larger than 1 MiB", "is it the right one?")
    try:
        return [document for document in yaml.load_all(data, _TextLoader) if document is not None]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SdockerError(
            f"not valid YAML: {' '.join(str(error).split())[:300]}", "save it as UTF-8, and indent with spaces"
        ) from None


class Table:
    """A mapping that remembers which keys were read."""

    def __init__(self, value: object, path: str, ignored: list[str]) -> None:
        if not isinstance(value, dict | None):
            raise SdockerError(f"{path or 'a document'} must be a mapping", "check its indentation")
        self.rest: dict[str, Any] = {str(key): item for key, item in (value or {}).items() if item is not None}
        self.path = path
        self.ignored = ignored
        self.asked: list[str] = []

    def where(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def _take(self, key: str) -> Any:
        self.asked.append(key)
        return self.rest.pop(key, None)

    def _scalar(self, value: object, key: str) -> str:
        if not isinstance(value, str) or not re.fullmatch("[^\0\ud800-\udfff]*", value):
            raise SdockerError(f"{self.where(key)} must be plain text or a number", "put it in quotes")
        return value

    def text(self, key: str, default: str | None = "") -> str:
        """With a default of None, the key is required."""
        value = self._take(key)
        if value is None and default is None:
            raise SdockerError(
                f"{self.where(key)} is missing",
                suggest(key, [*self.rest], "add it").replace("did you mean", "is it misspelled as"),
            )
        return self._scalar(default if value is None else value, key)

    def number(self, key: str, default: int) -> int:
        text = self.text(key, str(default))
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise SdockerError(f"{self.where(key)}: {text!r} is not a whole number", "write it in digits")
        return int(text)

    def flag(self, key: str) -> bool:
        text = self.text(key, "false").lower()
        if text not in ("true", "yes", "on", "false", "no", "off"):
            raise SdockerError(f"{self.where(key)}: {text!r} is neither true nor false", "write true or false")
        return text in ("true", "yes", "on")

    def quantity(self, key: str) -> Decimal:
        text = self.text(key, "0")
        match = re.fullmatch(
            r"\+?((?:[0-9]{1,18}\.?[0-9]{0,9}|\.[0-9]{1,9})(?:[eE][+-]?[0-9]{1,2})?)(m|k|[MGTP]|[KMGTP]i)?", text
        )
        if not match:
            raise SdockerError(
                f"{self.where(key)}: {text!r} is not a Kubernetes quantity", "write it as 2, 500m or 2Gi"
            )
        return Decimal(match[1]) * SUFFIXES[match[2] or ""]

    def _list(self, key: str) -> list[Any]:
        value = self._take(key) or []
        if not isinstance(value, list):
            raise SdockerError(f"{self.where(key)} must be a list", "start each entry with -")
        return value

    def words(self, key: str) -> list[str]:
        return [self._scalar(item, key) for item in self._list(key)]

    def table(self, key: str) -> "Table":
        return Table(self._take(key), self.where(key), self.ignored)

    def tables(self, key: str) -> Iterator["Table"]:
        return (Table(item, f"{self.where(key)}[{index}]", self.ignored) for index, item in enumerate(self._list(key)))

    def finish(self, harmless: str = "") -> None:
        """`harmless` is a pattern for the keys that can be ignored without changing the result."""
        for key in self.rest:
            if not re.fullmatch(harmless, key):
                hint = suggest(key, self.asked, "ignoring it could change the result; remove it if you can do without")
                raise SdockerError(f"{self.where(key)} is not supported", hint)
            self.ignored.append(self.where(key))
