"""`apptainer instance`: an instance is a detached container, with a name and pids of its own."""

import fnmatch
import json
import signal
from collections.abc import Mapping, Sequence

from ...common.errors import NotFound, SdockerError, tell
from ...common.frozen import replace
from ...common.units import aligned, parse_signal
from ...plan.command import Command
from ...plan.singularity import STARTSCRIPT
from ...wire.operations import ContainerInfo, ListContainers, StopContainer
from ..options import Options
from . import actions, flags

# An instance outlasts its script. `kill -1` reaches only the instance's processes, as it has pids of its own.
# A shell's background commands ignore SIGINT, so they get SIGTERM.
WAITING = f"""end() {{ kill -s "$1" -- -1; while kill -s 0 -- -1; do sleep 0.1; done; exit 0; }} 2> /dev/null
trap 'end TERM' INT TERM
for name in HUP USR1 USR2; do trap "end $name" $name; done
if [ -x {STARTSCRIPT} ]; then {STARTSCRIPT} "$@" & fi
while :; do sleep 86400 & wait $!; [ $? -ne 127 ] || exit 127; done
"""


def _matching(pattern: str) -> list[ContainerInfo]:
    running = actions.keeper("any").ask(ListContainers(ended_too=False))
    found = (each for each in running if each.plan.front_end == "apptainer" and each.plan.name)
    return sorted((each for each in found if fnmatch.fnmatchcase(each.name, pattern)), key=lambda each: each.name)


def named(pattern: str) -> list[ContainerInfo]:
    if found := _matching(pattern):
        return found
    hint = "an instance belongs to its job and node; `apptainer instance list` shows those here"
    raise NotFound(f"no instance found with name {pattern}", hint)


def _start(verb: str, words: Sequence[str], host: Mapping[str, str], is_quiet: bool) -> None:
    options, (image, *rest) = actions.read(verb, words, host)
    if not rest or not rest[0] or image.startswith(actions.INSTANCE):
        raise SdockerError(f"{verb} needs an image and a name", f"write: apptainer {verb} [FLAGS] IMAGE NAME")
    name, *arguments = rest
    if verb == "instance run":
        command = Command(tuple(arguments), evaluates_arguments=not options.on("--no-eval"))
    else:
        command = Command(("-c", WAITING, "instance", *arguments), "/bin/sh")
    wanted = actions.build("start", options, image, command, host, is_quiet)
    request = replace(wanted.request, name=name, detach=True, pid="private", log_driver="local")
    command = replace(wanted.command, env=wanted.command.env | {f"{each}INSTANCE": name for each in flags.PREFIXES})
    actions.start(replace(wanted, request=request, command=command), host)
    if path := options.last("--pid-file"):
        try:
            with open(path, "w") as file:
                print(named(name)[0].pid, file=file)
        except OSError as error:
            actions.keeper("any").ask(StopContainer(name, signal.SIGKILL, 0))
            raise SdockerError(f"can't write --pid-file {path}: {error.strerror}", "name another file") from None
    if not is_quiet:
        tell("instance started successfully")


def _list(options: Options, patterns: Sequence[str]) -> None:
    rows = [
        {"instance": each.name, "pid": each.pid, "img": each.plan.image.name, "ip": _address(each)}
        for each in _matching(patterns[0] if patterns else "*")
    ]
    if options.on("--json"):
        print(json.dumps({"instances": rows}, indent="\t"))
        return
    table = [["INSTANCE NAME", "PID", "IP", "IMAGE"]]
    table += [[str(row[key]) for key in ("instance", "pid", "ip", "img")] for row in rows]
    print(aligned(table, gap=4), end="")


def _address(instance: ContainerInfo) -> str:
    return next((link.address for link in instance.links), "")


def _stop(options: Options, patterns: Sequence[str], is_quiet: bool) -> None:
    if not patterns and not options.on("--all"):
        raise SdockerError("no instance was named", "give a name, or --all")
    if not (seconds := options.last("--timeout", "10")).isdecimal():
        raise SdockerError(f"--timeout {seconds}: not a number of seconds", "write 10")
    number = signal.SIGKILL if options.on("--force") else parse_signal(options.last("--signal", "INT"), "--signal")
    for instance in named("*" if options.on("--all") else patterns[0]):
        if not is_quiet:
            tell(f"stopping {instance.name} instance of {instance.plan.image.name} (PID={instance.pid})")
        actions.keeper("any").ask(StopContainer(instance.id, int(number), int(seconds)))


def main(verb: str, words: Sequence[str], host: Mapping[str, str], is_quiet: bool) -> None:
    if verb in ("instance start", "instance run"):
        _start(verb, words, host, is_quiet)
        return
    options, patterns = flags.read(verb, words, host)
    if len(patterns) > 1:
        raise SdockerError(f"{verb} takes one name, and got {len(patterns)}", "quote a pattern: 'web*'")
    if verb == "instance list":
        _list(options, patterns)
    else:
        _stop(options, patterns, is_quiet)
