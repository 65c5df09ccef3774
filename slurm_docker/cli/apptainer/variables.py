"""The variables that Apptainer gives a command."""

import os
import re
from collections.abc import Mapping

from ...common import delegation
from ...common.errors import SdockerError, tell
from ...common.frozen import replace
from ...devices import observe
from ...keeper import processes
from ...plan import assignments
from ...plan.command import PROXIES, Command
from ...slurm import cgroups
from .. import values
from ..options import Options
from .flags import PREFIXES, listed

INJECTING = ("APPTAINERENV_", "SINGULARITYENV_")
PROMPT = {"PS1": "Apptainer> ", "PROMPT_COMMAND": 'PS1="Apptainer> "; unset PROMPT_COMMAND'}
# What a shell would evaluate in double quotes.
SPECIAL = re.compile(r"[$`\\]")
WORD = r"""(?:"(?:[^"\\]|\\.)*"|'[^']*'|\\.|[^\s'"\\;])*"""
ASSIGNMENT = re.compile(rf"(?:export[ \t]+)?({assignments.NAME})=({WORD})(?:[ \t]*(?:[;\n]|\Z)|[ \t]+(?=#))", re.DOTALL)
# Slurm's variables that tell where a task is, and which GPUs it has.
OF_SLURM = (*observe.SENT, "SLURM_CONF", "SLURM_CONF_SERVER", "SLURMD_NODENAME")


def of_slurm(host: Mapping[str, str]) -> dict[str, str]:
    """Returns those that `env -` has removed, from the nearest ancestor that has them.

    Without a device filter, nothing else tells a step's GPUs from the job's.
    """
    pid = task.parent if (task := delegation.task.get()) else os.getppid()
    while "SLURM_JOB_ID" not in host and pid > 1:
        theirs = dict(entry.partition("=")[::2] for entry in cgroups.read(f"/proc/{pid}/environ").split("\0"))
        if "SLURM_JOB_ID" in theirs:
            return {name: theirs[name] for name in OF_SLURM if name in theirs and name not in host}
        try:
            pid = int(processes.fields(f"/proc/{pid}")[1])
        except (OSError, IndexError):
            break
    return {}


def _of_flag(text: str) -> dict[str, str]:
    fields = values.csv_fields(text, "--env") if text.count("=") > 1 else [text.strip('"')]
    if not fields or not all("=" in field[1:] for field in fields):
        raise SdockerError(f"--env {text}: not NAME=VALUE", """quote a value that has commas: --env '"A=b=1,2"'""")
    return dict(field.split("=", 1) for field in fields)


def _after_gap(text: str, position: int) -> int:
    """Returns the position after any spaces and comments."""
    gap = re.compile(assignments.NOTHING).match(text, position)
    return gap.end() if gap else position


def _of_file(path: str, host: Mapping[str, str]) -> dict[str, str]:
    """Reads an --env-file. It is never run, so that it can do nothing outside the container."""
    # It may be a pipe, or one of the task's descriptors.
    delegation.leave_to_task()
    try:
        with open(path, "rb") as file:
            text = os.fsdecode(file.read())
    except OSError as error:
        raise SdockerError(f"can't read --env-file {path}: {error.strerror}", "check its path") from None
    env: dict[str, str] = {}
    position = _after_gap(text, 0)
    while position < len(text):
        try:
            if not (found := ASSIGNMENT.match(text, position)) or "\0" in found[2]:
                raise assignments.NeedsShell
            env[found[1]] = assignments.value(found[2], {**host, **env})
        except assignments.NeedsShell:
            line = text.count("\n", 0, position) + 1
            hint = "write NAME=VALUE, with quotes around spaces and signs; it can use variables, but no commands"
            raise SdockerError(f"line {line} of --env-file {path} is no plain assignment", hint) from None
        position = _after_gap(text, found.end())
    return env


def injected(options: Options, host: Mapping[str, str]) -> dict[str, str]:
    """Returns those that win over the image's."""
    env: dict[str, str] = {}
    for prefix in reversed(INJECTING):
        env |= {name.removeprefix(prefix): host[name] for name in host if name.startswith(prefix) and name != prefix}
    for path in listed(options, "--env-file"):
        env |= _of_file(path, host)
    for text in options.all("--env"):
        env |= _of_flag(text)
    if env.pop("HOME", None) is not None:
        tell("warning: HOME can't be set as a variable; use --home")
    return env


def _passed(options: Options, host: Mapping[str, str]) -> dict[str, str]:
    withheld = ("HOME", "PATH", "LD_LIBRARY_PATH", *listed(options, "--no-env"))
    always = {name: value for name, value in host.items() if name == "TERM" or name.lower() in PROXIES}
    if options.on("--cleanenv"):
        return always | {"LANG": "C"}
    # The plugin's options would start a container in this one.
    ours = (*PREFIXES, *INJECTING, "SLURM_SPANK_")
    return {name: value for name, value in host.items() if name not in withheld and not name.startswith(ours)} | always


def provided(
    command: Command, options: Options, host: Mapping[str, str], given: Mapping[str, str], told: Mapping[str, str]
) -> Command:
    """`given` has the injected variables, and `told` those that tell of the container, with no prefix."""
    evaluates = not options.on("--no-eval")
    env = {name: value for name, value in given.items() if name not in ("PREPEND_PATH", "APPEND_PATH", "UID", "GID")}
    evaluated = {name: value for name, value in env.items() if evaluates and SPECIAL.search(value)}
    before, after = (given.get(name, "") for name in ("PREPEND_PATH", "APPEND_PATH"))
    if (before or after) and "PATH" not in env:
        if not evaluates:
            before, after = (SPECIAL.sub(r"\\\g<0>", text) for text in (before, after))
        evaluated["PATH"] = ":".join(filter(None, [before, "$PATH", after]))
    env = {name: value for name, value in env.items() if name not in evaluated}
    env |= {prefix + name: value for prefix in PREFIXES for name, value in told.items()}
    if not evaluates:
        env["SINGULARITY_NO_EVAL"] = "1"
    base_env = _passed(options, host) | PROMPT | {"USER_PATH": host.get("PATH", "")}
    return replace(command, env=env, evaluated=evaluated, base_env=base_env)
