"""Reads options as Docker does: `-dit`, `-eA=1`, `--rm=false`, and nothing after the first argument."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ..common.errors import SdockerError, suggest

SLURMS = ("--gres", "--mem", "--time", "--partition", "--nodes", "--ntasks", "--cpus-per-task", "--pty", "--mpi")
TRUE, FALSE = ("1", "t", "true"), ("0", "f", "false")
Treatment = Literal["honoured", "accepted", "warned", "refused"]


class Flag(NamedTuple):
    """`names` is like "--volume -v". A flag without a `value` is a switch."""

    names: str
    value: str
    treatment: Treatment
    note: str

    @property
    def name(self) -> str:
        return self.names.split()[0]


def alike(treatment: Treatment, note: str, *flags: str) -> list[Flag]:
    """Returns flags that share a note. Each is written as its names, with a final `=` if it takes a value."""
    return [Flag(names.rstrip("="), "VALUE" if names.endswith("=") else "", treatment, note) for names in flags]


class Options(dict[str, list[str]]):
    """Every value of each option that was given, under its first name."""

    def last(self, name: str, default: str = "") -> str:
        return self.get(name, [default])[-1]

    def on(self, name: str) -> bool:
        return self.last(name) == "true"

    def all(self, name: str) -> list[str]:
        return self.get(name, [])


def boolean(text: str, what: str) -> bool:
    if text.lower() not in TRUE + FALSE:
        raise SdockerError(f"{what}: {text!r} is neither true nor false", "write true or false")
    return text.lower() in TRUE


def _leading_flag(word: str, known: Mapping[str, Flag], command: str) -> str:
    """Returns the known flag that `word` starts with."""
    is_long = word.startswith("--")
    name = word.partition("=")[0] if is_long else word[:2]
    if name in known:
        return name
    if name in SLURMS:
        raise SdockerError(f"unknown flag {name}", f"it is Slurm's: srun {word} sdocker {command} ...")
    wanted = name if is_long else f"-{word}"
    raise SdockerError(f"unknown flag {name}", suggest(wanted, [*known], f"`sdocker {command} --help` lists them"))


def _take_value(flag: Flag, name: str, word: str, rest: list[str], command: str) -> str:
    """May take the next word off `rest`, or put back the flags that follow a switch, as the `it` of `-dit`."""
    tail = word.removeprefix(name)
    if tail.startswith("="):
        return tail[1:] if flag.value else str(boolean(tail[1:], name)).lower()
    if flag.value:
        if not tail and not rest:
            raise SdockerError(f"{name} needs a value", f"write {name} {flag.value}")
        return tail or rest.pop(0)
    if tail.startswith("-"):
        raise SdockerError(f"unknown flag in {word}", f"`sdocker {command} --help` lists them")
    if tail:
        rest.insert(0, f"-{tail}")
    return "true"


def _refuse(notes: Mapping[str, str]) -> None:
    """Names all refused flags in one error, as each try may cost a wait in the queue."""
    if len(notes) > 1:
        hints = "\nhint: ".join(f"{name}: {note}" for name, note in notes.items())
        raise SdockerError(f"{', '.join(notes)} are not supported", hints)
    if notes:
        ((name, note),) = notes.items()
        raise SdockerError(f"{name} is not supported", note)


def parse(flags: Sequence[Flag], words: Sequence[str], command: str) -> tuple[Options, list[str]]:
    known = {name: flag for flag in flags for name in flag.names.split()}
    options = Options()
    rest = list(words)
    refused: dict[str, str] = {}
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        name = _leading_flag(word, known, command)
        flag = known[name]
        value = _take_value(flag, name, word, rest, command)
        if flag.treatment == "refused" and (flag.value or value == "true"):
            refused[name] = flag.note
        options.setdefault(flag.name, []).append(value)
    _refuse(refused)
    return options, rest
