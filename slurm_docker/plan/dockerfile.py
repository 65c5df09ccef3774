"""Rewrites a Dockerfile, so that it names no image but those that its user may have."""

import re
from collections.abc import Callable, Mapping, Sequence

from ..common.errors import SdockerError


def _keyword_and_rest(instruction: str) -> tuple[str, str]:
    keyword, *rest = instruction.split(None, 1)
    # Docker would read on into the next line, and so see other instructions than we do.
    if not re.fullmatch(r"[A-Za-z]+", keyword) or instruction.rstrip().endswith("\\"):
        raise SdockerError(f"the Dockerfile has {instruction[:60]!r}", "that is not an instruction")
    return keyword.upper(), "".join(rest).strip()


def instructions(text: str) -> list[tuple[str, str]]:
    """Each keyword with the rest of its instruction, on one line."""
    lines = text.removeprefix("\ufeff").split("\n")
    if any(re.match(r"#\s*escape\s*=\s*`", line, re.IGNORECASE) for line in lines[:5]):
        raise SdockerError("the Dockerfile's escape directive is not supported", "continue lines with a backslash")
    found, pending = [], ""
    for line in (*(line.rstrip() for line in lines if line.strip() and not line.lstrip().startswith("#")), ""):
        pending += line.removesuffix("\\")
        if not line.endswith("\\") and pending.strip():
            found.append(_keyword_and_rest(pending))
            pending = ""
    return found


def _expand(text: str, variables: Mapping[str, str]) -> str:
    return re.sub(
        r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})",
        lambda match: variables.get(match[1] or match[2]) or match[3] or "",
        text,
    )


def _declare(rest: str, arguments: Mapping[str, str], variables: dict[str, str]) -> None:
    """Adds an ARG's variables."""
    for name, _, default in (word.partition("=") for word in rest.split()):
        value = arguments[name] if name in arguments else _expand(default.strip("\"'"), variables)
        # No image's name is longer, and a value can double with each line.
        variables[name] = value[:513]


def _source(name: str, earlier: Sequence[str], resolve: Callable[[str], str]) -> str:
    """One of the earlier stages, or else an image's ID."""
    return name.lower() if name.lower() in filter(None, earlier) else resolve(name)


def _rewrite_from(
    rest: str, variables: Mapping[str, str], earlier: Sequence[str], resolve: Callable[[str], str]
) -> tuple[str, str]:
    """The new text after FROM, and the stage's name, which may be empty."""
    match = re.fullmatch(r"(?:--platform=\S+\s+)?(\S+)(?:\s+[Aa][Ss]\s+([A-Za-z][\w.-]*))?", rest, re.ASCII)
    if not match:
        raise SdockerError(f"the Dockerfile has FROM {rest[:80]}", "write FROM IMAGE [AS NAME]")
    name, stage = _expand(match[1], variables).strip('"'), (match[2] or "").lower()
    base = name if name == "scratch" else _source(name, earlier, resolve)
    return f"{base} AS {stage}" if stage else base, stage


def _rewrite_flags(keyword: str, rest: str, earlier: Sequence[str], resolve: Callable[[str], str]) -> str:
    flags = re.match(r"(?:--(?:from=[\w.:/@-]+|[a-z-]+(?<!from)(?:=[\w.:,=/@${}-]+)?)\s+)*(?!\s|--)", rest, re.ASCII)
    if not flags or not flags[0] or not re.match(r"[!-~]", rest[flags.end() :]):
        raise SdockerError(f"the Dockerfile has {keyword} {rest[:60]}", "write its flags without quotes")
    numbers = [str(number) for number in range(len(earlier))]
    words = flags[0].split()
    for position, word in enumerate(words):
        if word.startswith("--from=") and word[7:] not in numbers:
            words[position] = f"--from={_source(word[7:], earlier, resolve)}"
    return " ".join([*words, rest[flags.end() :]])


def rewrite(text: str, arguments: Mapping[str, str], resolve: Callable[[str], str]) -> str:
    """`resolve` turns an image's name into the ID to use, or refuses it."""
    variables: dict[str, str] = {}
    stages: list[str] = []
    lines = []
    for keyword, rest in instructions(text):
        if keyword == "ARG" and not stages:
            _declare(rest, arguments, variables)
        elif keyword == "FROM":
            rest, stage = _rewrite_from(rest, variables, stages, resolve)
            stages.append(stage)
        elif keyword == "ONBUILD":
            raise SdockerError("ONBUILD is not supported", "put the instruction into the Dockerfile that needs it")
        elif keyword in ("COPY", "ADD") and not re.match(r"[!-~]", rest):
            # Docker takes some other characters for spaces, and would find a flag behind them.
            raise SdockerError(f"the Dockerfile has {keyword} {rest[:60]!r}", "start the path with ./")
        elif rest.startswith("--"):
            rest = _rewrite_flags(keyword, rest, stages[:-1], resolve)
        lines.append(f"{keyword} {rest}\n")
    if not stages:
        raise SdockerError("the Dockerfile has no FROM", "start it with FROM IMAGE")
    return "".join(lines)
