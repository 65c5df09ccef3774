"""How Apptainer's images keep their settings: as scripts in /.singularity.d."""

import contextlib
import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence

from ..wire.values import Image
from . import assignments, enroot
from .command import DEFAULT_PATH, SCRIPTS

TOP = "/.singularity.d"
RUNSCRIPT, STARTSCRIPT, ENV = f"{TOP}/runscript", f"{TOP}/startscript", f"{TOP}/env"
# Where Docker's ENV is kept.
DOCKERS = (f"{ENV}/10-docker2singularity.sh", f"{ENV}/10-docker.sh")
# Every image has these from Apptainer. They serve its options, and say nothing of the image.
APPTAINERS = (f"{ENV}/95-apps.sh", f"{ENV}/99-base.sh", f"{ENV}/99-runtimevars.sh")
SHELLS = ("/bin/bash", "/usr/bin/bash", "/bin/sh", "/usr/bin/sh")
# The start of a runscript that was made of Docker's settings.
FROM_DOCKER = r"(?s)#!/bin/sh\nOCI_ENTRYPOINT=('.*?')\nOCI_CMD=('.*?')\n(?=\n|CMDLINE_ARGS=|# )"
DOCKERS_END = 'eval "set ${SINGULARITY_OCI_RUN}"\nexec "$@"\n'
DOCKERS_WORD = r'(?s)"(?:[^"\\]|\\.)*"'
# Apptainer puts the libraries of --nv there, and the variables of --env after the script of this name.
BASE_SCRIPT = 'export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"\n'


def completed_path(path: str) -> str:
    """Appends those of the usual directories that it lacks."""
    directories = path.split(":") if path else []
    return ":".join([*directories, *(each for each in DEFAULT_PATH.split(":") if each not in directories)])


def _variables(read: Callable[[str], str], names: Sequence[str]) -> dict[str, str]:
    env = {"PATH": DEFAULT_PATH}
    paths = [f"{ENV}/{name}" for name in sorted(names) if re.fullmatch(r"[^.].*\.sh", name)]
    paths = [path for path in paths if path not in APPTAINERS]
    shell = None
    for index, path in enumerate(paths):
        try:
            env = assignments.after(read(path), env)
        except assignments.NeedsShell:
            shell = next(filter(read, SHELLS), "") if shell is None else shell
            if shell:
                return env | {SCRIPTS: ":".join([shell, *paths[index:]])}
            env[SCRIPTS] = f"{env.get(SCRIPTS, '')}:{path}"
        if path in DOCKERS:
            env["PATH"] = completed_path(env["PATH"])
    return env


def _words(text: str) -> tuple[str, ...]:
    return tuple(assignments.value(word, {}) for word in re.findall(DOCKERS_WORD, assignments.value(text, {})))


def settings(read: Callable[[str], str], names: Sequence[str]) -> Image:
    """`read` gives a file's text, or "" if there is none. `names` are those in the directory ENV."""
    env = _variables(read, names)
    runscript = read(RUNSCRIPT)
    if runscript.endswith(DOCKERS_END) and (dockers := re.match(FROM_DOCKER, runscript)):
        with contextlib.suppress(assignments.NeedsShell):
            return Image("", "", env, entrypoint=_words(dockers[1]), command=_words(dockers[2]))
    lines = [line.strip() for line in runscript.splitlines()]
    if all(not line or line.startswith(("#", 'echo "There is no runscript defined')) for line in lines):
        return Image("", "", env, command=("/bin/sh",))
    return Image("", "", env, entrypoint=(RUNSCRIPT,))


def or_enroots(read: Callable[[str], str], names: Sequence[str]) -> Image:
    """Returns the settings of any root file system. A .sqsh that was saved from a SIF has both kinds."""
    rc = read("/etc/rc")
    return settings(read, names) if names and not enroot.is_rc(rc) else enroot.settings(read("/etc/environment"), rc)


def _runscript(image: Image) -> str:
    """Writes a runscript for Docker's entrypoint and command.

    The arguments stay text. Apptainer knows it by its last lines, and then needs no shell in the image for it.
    """
    entrypoint, command = (" ".join(map(assignments.quoted, words)) for words in (image.entrypoint, image.command))
    return (
        f"#!/bin/sh\nOCI_ENTRYPOINT={shlex.quote(entrypoint)}\nOCI_CMD={shlex.quote(command)}\n\n"
        'SINGULARITY_OCI_RUN="-- $OCI_ENTRYPOINT $OCI_CMD"\n'
        "if [ $# -gt 0 ]; then\n"
        """    SINGULARITY_OCI_RUN="-- $OCI_ENTRYPOINT "'"$@"'\n"""
        f"fi\n{DOCKERS_END}"
    )


def settings_files(image: Image) -> dict[str, str]:
    """Returns the text of the files that give Apptainer the image's variables and entrypoint, by their paths."""
    names = [name for name in image.env if re.fullmatch(assignments.NAME, name) and name not in (SCRIPTS, "HOME")]
    exports = "".join(f"export {name}={assignments.quoted(image.env[name])}\n" for name in names)
    is_taken = DOCKERS[0] in image.env.get(SCRIPTS, "").split(":")
    files = {DOCKERS[1] if is_taken else DOCKERS[0]: f"#!/bin/sh\n{exports}"}
    if image.entrypoint != (RUNSCRIPT,):
        files[RUNSCRIPT] = _runscript(image)
    return files


def usual_files(labels: Mapping[str, str]) -> dict[str, str]:
    """Returns those that Apptainer expects, for an image that lacks them."""
    return {
        f"{ENV}/90-environment.sh": "#!/bin/sh\n",
        f"{ENV}/99-base.sh": f"#!/bin/sh\n{BASE_SCRIPT}",
        STARTSCRIPT: "#!/bin/sh\n",
        f"{TOP}/labels.json": json.dumps(labels, indent=1) + "\n",
    }


def is_among_variables(path: str, script: str, image: Image) -> bool:
    """Whether the image's variables have this script's effect already, so that it must not be sourced again."""
    if path in (*APPTAINERS, *image.env.get(SCRIPTS, "").split(":")):
        return False
    try:
        names = assignments.after(script, {"PATH": ""}).keys() - {"PATH"}
    except assignments.NeedsShell:
        return False
    return names <= image.env.keys() and (bool(names) or "PATH=" in script)
