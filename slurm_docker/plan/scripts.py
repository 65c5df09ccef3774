"""Has a shell source the environment scripts of an Apptainer image, and then become the command.

Most scripts only set variables, and plan/singularity.py has put those among the image's own. The image's variable
SCRIPTS names a shell and the scripts that are left. Only those, or a value that is hard to evaluate, take a shell.
"""

import re
import shlex
from collections.abc import Mapping, Sequence

from ..wire.run import Description
from . import assignments
from .command import DEFAULT_PATH, HOST_GPU_NUMBERS, SCRIPTS, Command, search_paths, with_search_paths
from .singularity import DOCKERS, RUNSCRIPT

# Of the variables that are not the image's, the scripts see only these.
SEEN = re.compile(r"PATH|HOME|PWD|(APPTAINER|SINGULARITY)_(NAME|CONTAINER|INSTANCE|APPNAME)")
# A shell can't set these, so they stay in the environment all along.
UNTOUCHED = re.compile(rf"(?!{assignments.NAME}\Z).*|E?UID|PPID|SHELLOPTS|BASHOPTS|BASH_VERSINFO", re.DOTALL)
# With --posix, bash does not read the file that BASH_ENV names.
BASH_OPTIONS, BASH_START = ("--norc", "--posix"), "set +o posix"
SH_START = 'source() { . "$@"; }'


def _in_quotes(text: str) -> str:
    return '"' + text.replace('"', '\\"') + '"'


def _evaluated(command: Command, plan: Description) -> dict[str, str]:
    """Returns the variables that are to be evaluated.

    As with -e, the variables that go with the task's devices can't be replaced.
    """
    fixed = {*HOST_GPU_NUMBERS, *plan.engine_env, *plan.resource_env}
    return {
        name: text for name, text in command.evaluated.items() if name not in fixed and not UNTOUCHED.fullmatch(name)
    }


def _is_weak(name: str, value: str, command: Command, plan: Description) -> bool:
    """Whether a script may replace this value."""
    if name in command.env or name in plan.engine_env:
        return False
    if name in ("PATH", "LD_LIBRARY_PATH"):
        return name not in plan.site_env
    return value in (plan.image.env.get(name), command.base_env.get(name), command.defaults.get(name))


def _appending(name: str, directory: str) -> str:
    appended = f'export {name}="${{{name}:+${name}:}}{directory}"'
    return f'case ":${{{name}-}}:" in *:{directory}:*) ;; *) {appended} ;; esac'


def _script(command: Command, plan: Description, env: Mapping[str, str], start: dict[str, str]) -> list[str]:
    """Returns the lines that follow the scripts. Values go by way of `start`, as anyone can read a command line."""
    evaluated = _evaluated(command, plan)
    appending = [_appending(name, directory) for name, directory in search_paths(plan)]
    # First too, as an empty $LD_LIBRARY_PATH in an evaluated value would stand for the current directory.
    lines = [f"unset {' '.join(HOST_GPU_NUMBERS)}", *appending]
    for index, (name, text) in enumerate(evaluated.items()):
        start[carrier := f"SDOCKER_E{index}"] = f"export {name}={_in_quotes(text)}"
        lines.append(f'eval "${carrier}"; unset {carrier}')
    for index, (name, value) in enumerate(env.items()):
        is_weak = _is_weak(name, value, command, plan)
        if UNTOUCHED.fullmatch(name):
            start[name] = value
        # bash drops a PS1 that it starts with.
        elif name not in evaluated and not (is_weak and name in start and name != "PS1"):
            start[carrier := f"SDOCKER_V{index}"] = value
            source = f"{{{name}-${carrier}}}" if is_weak else carrier
            lines.append(f'export {name}="${source}"; unset {carrier}')
    return lines + appending


def applied(
    command: Command, plan: Description, argv: Sequence[str], env: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Returns what is to be executed, and its environment, given those of an image with no scripts."""
    shell, _, listed = plan.image.env.get(SCRIPTS, "").partition(":")
    paths = listed.split(":") if shell and listed else []
    start = {name: value for name, value in env.items() if SEEN.fullmatch(name)}
    start |= {name: value for name, value in plan.image.env.items() if name in env and name not in ("HOME", "PWD")}
    # A runscript that was made of an entrypoint evaluates its arguments. Any other gets them as they are.
    evaluates = command.evaluates_arguments and argv[0] != RUNSCRIPT
    own = len(argv) - len(command.arguments) if evaluates else len(argv)
    words = [f'"{word}"' for word in argv[own:]]
    if not paths:
        try:
            evaluated = _evaluated(command, plan)
            seen = with_search_paths(start, plan)
            given = {name: assignments.value(_in_quotes(text), seen) for name, text in evaluated.items()}
            final = with_search_paths({**env, **given}, plan)
            return [*argv[:own], *(assignments.value(word, final) for word in words)], final
        except assignments.NeedsShell:
            pass
    is_bash = shell.endswith("/bash")
    lines = [BASH_START if is_bash else SH_START]
    for path in paths:
        lines.append(f"if test -f {shlex.quote(path)}; then . {shlex.quote(path)}; fi")
        if path in DOCKERS:
            lines += [_appending("PATH", directory) for directory in DEFAULT_PATH.split(":")]
    lines += _script(command, plan, env, start)
    lines.append(" ".join(['exec "$@"', *words]))
    options = BASH_OPTIONS if is_bash else ()
    return [shell or "/bin/sh", *options, "-c", "\n".join(lines), "sdocker", *argv[:own]], start
