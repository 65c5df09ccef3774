"""Evaluates the plainest of shell scripts, those that only set variables, without a shell."""

import re
from collections.abc import Mapping

# The patterns are compiled at their first use, as every keeper loads this module.
NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# A shell, or the container, has its own value for these.
LIVE = r"HOME|PWD|UID|EUID|GID|PPID|RANDOM|HOSTNAME|BASH\w*|(APPTAINER|SINGULARITY)_\w+"
ORDINARY = r"[\w/.,:=@%+-]+"
REFERENCE = rf"\$(?:({NAME})|\{{({NAME})(\}}|:[-+]))"
NOTHING = r"(?:\s|#.*)*"
ASSIGNMENT = rf"(export[ \t]+)?({NAME})="
EXPORT = rf"export((?:[ \t]+{NAME})+)"
END = r"[ \t]*(?:[;\n]|\Z|(?<=[ \t])#.*)"
# A few lines that double a value could fill the memory.
MAX_CHARACTERS, MAX_DEPTH = 4 * 2**20, 20


class NeedsShell(Exception):
    pass


class _Reader:
    def __init__(self, text: str, variables: Mapping[str, str]) -> None:
        self.text = text
        self.variables = {**variables}
        self.position = 0
        self.characters = 0
        # The variable that is being set.
        self.target = ""

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self.text, self.position):
            self.position = found.end()
        return found

    def _character(self) -> str:
        if self.position == len(self.text):
            raise NeedsShell
        self.position += 1
        return self.text[self.position - 1]

    def _enclosed(self, end: str, is_quoted: bool, depth: int) -> str:
        value = self.word(end, is_quoted, depth + 1)
        self._character()
        return value

    def _referred_to(self, reference: re.Match[str], is_quoted: bool, depth: int) -> str:
        name = reference[1] or reference[2]
        operator = reference[3]
        is_own_default = (name, operator) == (self.target, ":-")
        if self.target and re.fullmatch(LIVE, name) and not is_own_default:
            raise NeedsShell
        value = self.variables.get(name, "")
        if operator not in (":-", ":+"):
            return value
        other = self._enclosed("}", is_quoted, depth)
        return (value or other) if operator == ":-" else (value and other)

    def _piece(self, is_quoted: bool, depth: int) -> str:
        if depth > MAX_DEPTH:
            raise NeedsShell
        if ordinary := self.take(ORDINARY):
            return ordinary[0]
        if reference := self.take(REFERENCE):
            return self._referred_to(reference, is_quoted, depth)
        character = self._character()
        if character == "\\":
            escaped = self._character()
            if escaped == "\n":
                return ""
            return escaped if not is_quoted or escaped in '$`"\\' else f"\\{escaped}"
        if character == '"':
            return self._enclosed('"', True, depth)
        if character == "'" and not is_quoted:
            return "".join(iter(self._character, "'"))
        if character in "$`" or not is_quoted:
            raise NeedsShell
        return character

    def word(self, ends: str, is_quoted: bool = False, depth: int = 0) -> str:
        """Returns the value of the text up to one of these characters."""
        value = ""
        while self.position < len(self.text) and self.text[self.position] not in ends:
            piece = self._piece(is_quoted, depth)
            self.characters += len(piece)
            if self.characters > MAX_CHARACTERS:
                raise NeedsShell
            value += piece
        return value


def after(script: str, env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables once the script has been sourced, or raises NeedsShell."""
    reader = _Reader(script, env)
    exported = {*env}
    while reader.take(NOTHING) and reader.position < len(script):
        if assignment := reader.take(ASSIGNMENT):
            reader.target = assignment[2]
            reader.variables[reader.target] = reader.word(" \t\n;")
            if assignment[1]:
                exported.add(reader.target)
        elif export := reader.take(EXPORT):
            exported.update(export[1].split())
        else:
            raise NeedsShell
        if not reader.take(END):
            raise NeedsShell
    # A later script may use one that is not exported.
    if not reader.variables.keys() <= exported:
        raise NeedsShell
    return reader.variables


def value(word: str, env: Mapping[str, str]) -> str:
    """Returns what a shell makes of one word, or raises NeedsShell."""
    return _Reader(word, env).word("")


def quoted(text: str) -> str:
    """Returns the text in double quotes, in which nothing is evaluated."""
    return '"' + re.sub(r'(["$`\\])', r"\\\1", text) + '"'
