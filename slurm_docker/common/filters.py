"""Docker's filters, as --filter and the API give them."""

import re
from collections.abc import Callable, Mapping, Sequence

from .errors import SdockerError

Filters = Mapping[str, Sequence[str]]


def has_label(labels: Mapping[str, str], text: str) -> bool:
    """`text` is a filter's value: KEY, or KEY=VALUE."""
    key, equals, value = text.partition("=")
    return key in labels and (not equals or labels[key] == value)


def is_true(key: str, text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise SdockerError(f"invalid filter '{key}={text[:40]}': neither true nor false", f"write {key}=true")
    return text.lower() in ("true", "1")


def has_name(pattern: str, *names: str) -> bool:
    try:
        return any(re.search(pattern, name) for name in names)
    except re.error as error:
        raise SdockerError(f"--filter name={pattern}: {error}", "it is a regular expression") from None


def passes(filters: Filters, labels: Mapping[str, str], tests: Mapping[str, Callable[[str], bool]]) -> bool:
    """Whether a thing fits every key. It must have all the labels, and pass any other key's test for one value."""
    for key, values in filters.items():
        if key in ("label", "label!"):
            has_all = all(has_label(labels, text) for text in values)
            fits = has_all if key == "label" else not has_all
        else:
            fits = any(map(tests[key], values))
        if not fits:
            return False
    return True
