"""The part of Go's templates that scripts give to --format."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...common.errors import SdockerError, suggest

WORD = re.compile(r'"(?:[^"\\]|\\.)*"|`[^`]*`|:=|[()|,]|[^\s()|,:]+')


class Block(NamedTuple):
    keyword: str
    words: list[str]
    body: list[Any]
    otherwise: list[Any]


def text_of(value: Any) -> str:
    if isinstance(value, dict):
        return "map[" + " ".join(f"{key}:{text_of(value[key])}" for key in sorted(value)) + "]"
    if isinstance(value, list | tuple):
        return f"[{' '.join(map(text_of, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "<no value>" if value is None else str(value)


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        value = value.get(key, "") if isinstance(value, dict) else value[key]
    return value


def _json(value: Any) -> str:
    plain = {key: item for key, item in value.items() if not callable(item)} if isinstance(value, dict) else value
    return json.dumps(plain, separators=(",", ":"), ensure_ascii=False)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "json": _json,
    "slice": lambda value, start=0, end=None: value[start:end],
    "index": _index,
    "join": lambda parts, between: between.join(parts or ()),
    "split": str.split,
    "lower": str.lower,
    "upper": str.upper,
    "len": lambda value: len(value or ()),
    "truncate": lambda text, size: text[:size],
    "eq": lambda first, *others: first in others,
    "ne": lambda first, second: first != second,
    "not": lambda value: not value,
    "and": lambda *values: next((value for value in values if not value), values[-1]),
    "or": lambda *values: next((value for value in values if value), values[-1]),
    "print": lambda *values: "".join(map(text_of, values)),
    "println": lambda *values: " ".join(map(text_of, values)) + "\n",
    "printf": lambda form, *values: re.sub(r"(%[-\d.]*)[vd]", r"\1s", form) % tuple(map(text_of, values)),
}


def _parse(parts: Iterator[tuple[int, str]], depth: int) -> tuple[list[Any], list[str]]:
    """Returns the pieces up to an `else` or `end`, and that action's words."""
    pieces: list[Any] = []
    for position, part in parts:
        words = WORD.findall(part)
        if position % 2 == 0:
            pieces.append(part)
        elif depth and words[:1] in (["else"], ["end"]):
            return pieces, words
        elif words[:1] in (["if"], ["with"], ["range"]):
            pieces.append(_block(words, parts, depth))
        else:
            pieces.append(words)
    if depth:
        raise ValueError("an {{end}} is missing")
    return pieces, []


def _block(words: list[str], parts: Iterator[tuple[int, str]], depth: int) -> Block:
    body, ending = _parse(parts, depth + 1)
    if ending[:2] == ["else", "if"]:
        return Block(words[0], words[1:], body, [_block(ending[1:], parts, depth)])
    return Block(words[0], words[1:], body, _parse(parts, depth + 1)[0] if ending == ["else"] else [])


def _fields(value: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        # Docker's Go structures say ID where its JSON says Id.
        name = "Id" if name == "ID" and "Id" in value else name
        if not isinstance(value, dict) or name not in value:
            known = [key for key in value if key[0].isupper()] if isinstance(value, dict) else []
            raise SdockerError(
                f"--format: there is no field {name}", suggest(name, known, f"there are: {', '.join(known)}")
            )
        value = value[name]
    return value


def _operand(word: str, scope: dict[str, Any]) -> Any:
    if word.startswith((".", "$")):
        variable, _, path = word.partition(".")
        return _fields(scope[variable], path)
    if word in FUNCTIONS:
        return FUNCTIONS[word]
    if re.fullmatch(r'".*"|-?[0-9]+|true|false', word, re.DOTALL):
        return json.loads(word, strict=False)
    if word.startswith("`"):
        return word[1:-1]
    raise ValueError(f"there is no function {word}")


def _evaluate(words: list[str], scope: dict[str, Any]) -> Any:
    """Consumes `words`, up to a closing bracket."""
    piped: list[Any] = []
    operands: list[Any] = []
    while True:
        word = words.pop(0) if words else ")"
        if word in ("|", ")"):
            first, *rest = *operands, *piped
            if not callable(first) and rest:
                raise ValueError(f"{text_of(first)} is not a function")
            piped = [first(*rest) if callable(first) else first]
            operands = []
            if word == ")":
                return piped[0]
        elif word == "(":
            operands.append(_evaluate(words, scope))
        elif word.startswith("\0"):
            operands[-1] = _fields(operands[-1], word[1:])
        else:
            operands.append(_operand(word, scope))


def _body_scopes(block: Block, scope: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a scope for each time that the block's body is rendered. The dot is the variable with no name."""
    start = block.words.index(":=") + 1 if ":=" in block.words else 0
    names = [word for word in block.words[:start] if word.startswith("$")]
    value = _evaluate(block.words[start:], scope)
    if not value:
        return []
    if block.keyword == "range":
        pairs = sorted(value.items()) if isinstance(value, dict) else enumerate(value)
        return [scope | {"": item} | dict(zip(names[::-1], (item, key), strict=False)) for key, item in pairs]
    if block.keyword == "with":
        names.append("")
    return [scope | dict.fromkeys(names, value)]


def _render(pieces: list[Any], scope: dict[str, Any]) -> Iterator[str]:
    for piece in pieces:
        if not isinstance(piece, Block):
            yield piece if isinstance(piece, str) else text_of(_evaluate([*piece], scope))
        elif scopes := _body_scopes(piece, scope):
            for inner in scopes:
                yield from _render(piece.body, inner)
        else:
            yield from _render(piece.otherwise, scope)


def render(template: str, data: Any) -> str:
    try:
        # A dash inside the braces takes the spaces outside them away.
        text = re.sub(r"\s-\}\}\s*", "}}", template)
        text = re.sub(r"\s*\{\{-\s", "{{", text)
        parts = re.split(r"\{\{(.*?)\}\}", text, flags=re.DOTALL)
        if "{{" in parts[-1]:
            raise ValueError("a }} is missing")
        # A field right after a bracket is one of its result.
        parts[1::2] = [re.sub(r"\)\.(?=[A-Z])", ") \0", part) for part in parts[1::2]]
        return "".join(_render(_parse(enumerate(parts), 0)[0], {"": data, "$": data}))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise SdockerError(
            f"--format {template}: {error}", f"it can have if, with, range, {', '.join(FUNCTIONS)}"
        ) from None
