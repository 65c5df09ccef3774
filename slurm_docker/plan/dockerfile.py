"""Rewrites a Dockerfile, so that it names no image but those that its user may have."""

import re
from collections.abc import Callable, Mapping

from ..common.errors import SdockerError


def instructions(text: str) -> list[tuple[str, str]]:
    """Each keyword with the rest of its instruction, on one line."""
    lines = text.removeprefix("\ufeff").split("\n")
    if any(re.match(r"#\s*escape\s*=\s*`", line, re.IGNORECASE) for line in lines[:5]):
        raise SdockerError("the Dockerfile's escape directive is not supported", "continue lines with a backslash")
    found, pending = [], ""
    for line in (*(line.rstrip() for line in lines if line.strip() and not line.lstrip().startswith("#")), ""):
        pending += line.removesuffix("\\")
        if not line.endswith("\\") and pending.strip():
            keyword, *rest = pending.split(None, 1)
            # Docker would read on into the next line, and so see other instructions than we do.
            if not re.fullmatch(r"[A-Za-z]+", keyword) or pending.rstrip().endswith("\\"):
                raise SdockerError(f"the Dockerfile has {pending[:60]!r}", "that is not an instruction")
            found.append((keyword.upper(), "".join(rest).strip()))
            pending = ""
    return found


def _expand(text: str, variables: Mapping[str, str]) -> str:
    return re.sub(
        r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})",
        lambda match: variables.get(match[1] or match[2]) or match[3] or "",
        text,
    )


def rewrite(text: str, arguments: Mapping[str, str], resolve: Callable[[str], str]) -> str:
    """`resolve` turns an image's name into the ID to use, or refuses it."""
    variables: dict[str, str] = {}
    stages: list[str] = []
    lines = []

    def source(name: str) -> str:
        return name.lower() if name.lower() in filter(None, stages[:-1]) else resolve(name)

    for keyword, rest in instructions(text):
        if keyword == "ARG" and not stages:
            for name, _, default in (word.partition("=") for word in rest.split()):
                # No image's name is longer, and a value can double with each line.
                variables[name] = (arguments[name] if name in arguments else _expand(default.strip("\"'"), variables))[
                    :513
                ]
        elif keyword == "FROM":
            match = re.fullmatch(r"(?:--platform=\S+\s+)?(\S+)(?:\s+[Aa][Ss]\s+([A-Za-z][\w.-]*))?", rest, re.ASCII)
            if not match:
                raise SdockerError(f"the Dockerfile has FROM {rest[:80]}", "write FROM IMAGE [AS NAME]")
            name = _expand(match[1], variables).strip('"')
            stages.append((match[2] or "").lower())
            rest = (name if name == "scratch" else source(name)) + f" AS {stages[-1]}" * bool(stages[-1])
        elif keyword == "ONBUILD":
            raise SdockerError("ONBUILD is not supported", "put the instruction into the Dockerfile that needs it")
        elif keyword in ("COPY", "ADD") and not re.match(r"[!-~]", rest):
            # Docker takes some other characters for spaces, and would find a flag behind them.
            raise SdockerError(f"the Dockerfile has {keyword} {rest[:60]!r}", "start the path with ./")
        elif rest.startswith("--"):
            flags = re.match(
                r"(?:--(?:from=[\w.:/@-]+|[a-z-]+(?<!from)(?:=[\w.:,=/@${}-]+)?)\s+)*(?!\s|--)", rest, re.ASCII
            )
            if not flags or not flags[0] or not re.match(r"[!-~]", rest[flags.end() :]):
                raise SdockerError(f"the Dockerfile has {keyword} {rest[:60]}", "write its flags without quotes")
            earlier = [str(number) for number in range(len(stages) - 1)]
            words = [
                f"--from={source(word[7:])}" if word.startswith("--from=") and word[7:] not in earlier else word
                for word in flags[0].split()
            ]
            rest = " ".join([*words, rest[flags.end() :]])
        lines.append(f"{keyword} {rest}\n")
    if not stages:
        raise SdockerError("the Dockerfile has no FROM", "start it with FROM IMAGE")
    return "".join(lines)
