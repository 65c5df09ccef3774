"""Reads options as Docker does: `-dit`, `-eA=1`, `--rm=false`, and nothing after the first argument."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..common.errors import SdockerError, suggest

SLURMS = ("--gres", "--mem", "--time", "--partition", "--nodes", "--ntasks", "--cpus-per-task", "--pty", "--mpi")
TRUE, FALSE = ("1", "t", "true"), ("0", "f", "false")


class Flag(NamedTuple):
    """`names` is like "--volume -v". A flag without a `value` is a switch."""

    names: str
    value: str
    treatment: Literal["honoured", "accepted", "warned", "refused"]
    note: str

    @property
    def name(self) -> str:
        return self.names.split()[0]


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


def parse(flags: Sequence[Flag], words: Sequence[str], command: str) -> tuple[Options, list[str]]:
    known = {name: flag for flag in flags for name in flag.names.split()}
    options, rest = Options(), list(words)
    refused: dict[str, str] = {}
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        name, tail = (
            (word.partition("=")[0], word[len(word.partition("=")[0]) :]) if word[1] == "-" else (word[:2], word[2:])
        )
        flag = known.get(name)
        if flag is None and name in SLURMS:
            raise SdockerError(f"unknown flag {name}", f"it is Slurm's: srun {word} sdocker {command} ...")
        if flag is None:
            wanted = name if word[1] == "-" else f"-{word}"
            raise SdockerError(
                f"unknown flag {name}", suggest(wanted, [*known], f"`sdocker {command} --help` lists them")
            )
        if tail.startswith("="):
            value = tail[1:] if flag.value else str(boolean(tail[1:], name)).lower()
        elif not flag.value:
            value = "true"
            if tail.startswith("-"):
                raise SdockerError(f"unknown flag in {word}", f"`sdocker {command} --help` lists them")
            rest[:0] = [f"-{tail}"] * bool(tail)
        elif tail or rest:
            value = tail or rest.pop(0)
        else:
            raise SdockerError(f"{name} needs a value", f"write {name} {flag.value}")
        if flag.treatment == "refused" and (flag.value or value == "true"):
            refused[name] = flag.note
        options.setdefault(flag.name, []).append(value)
    # All at once, as each try may cost a wait in the queue.
    if len(refused) > 1:
        hints = "\nhint: ".join(f"{name}: {note}" for name, note in refused.items())
        raise SdockerError(f"{', '.join(refused)} are not supported", hints)
    for name, note in refused.items():
        raise SdockerError(f"{name} is not supported", note)
    return options, rest
