"""How enroot's squashfs files keep an image's settings: in /etc/environment and /etc/rc."""

import contextlib
import re
import shlex
from collections.abc import Callable, Mapping

from ..common.frozen import replace
from ..wire.values import Image
from .settings import entrypoint

QUOTED = re.compile(r"""(["']).*\1""")


def variables(environment: str) -> dict[str, str]:
    """Returns what the text of an /etc/environment sets."""
    pairs = re.findall(r"^[ \t]*(?:export )?([^\s=#]+)=(.*?)\r?$", environment, re.MULTILINE)
    return {name: value[1:-1] if QUOTED.fullmatch(value) else value for name, value in pairs}


def is_rc(text: str) -> bool:
    """Whether an /etc/rc is one that enroot, or sdocker, has written."""
    return "unset OLDPWD" in text


def settings(environment: str, rc: str) -> Image:
    """Reads the two files. A script that isn't in enroot's own form is run as the entrypoint that it is there."""
    directory = re.search(r'^cd "(/[^"]*)" && unset OLDPWD', rc, re.MULTILINE)
    env = variables(environment)
    # enroot has no such setting, so it is a comment of ours.
    user = re.search(r"^# user: (\S+)$", rc, re.MULTILINE)
    image = Image("", "", env, workdir=directory[1] if directory else "", user=user[1] if user else "")
    usual = re.search(r'^\s*exec (.*?)"\$@"\nelse\n\s*exec (.*)\nfi\s*\Z', rc, re.MULTILINE | re.DOTALL)
    with contextlib.suppress(ValueError):
        if usual:
            start, whole = map(shlex.split, usual.groups())
            return replace(image, entrypoint=entrypoint(start), command=tuple(whole[len(start) :]))
    return replace(image, entrypoint=("/bin/sh", "/etc/rc")) if directory else replace(image, command=("/bin/sh",))


def settings_files(image: Image) -> dict[str, str]:
    directory = re.sub(r'(["$`\\])', r"\\\1", image.workdir or "/")
    rc = [
        f'cd "{directory}" && unset OLDPWD || exit 1',
        "if [ $# -gt 0 ]; then",
        f'    exec {shlex.join(image.entrypoint)} "$@"',
        "else",
        f"    exec {shlex.join([*image.entrypoint, *image.command])}",
        "fi",
    ]
    if re.fullmatch(r"\S+", image.user):
        rc.insert(0, f"# user: {image.user}")
    # Reading takes one pair of quotes off.
    values = {name: f'"{value}"' if QUOTED.fullmatch(value) else value for name, value in image.env.items()}
    lines = [f"{name}={value}" for name, value in values.items() if "\n" not in value]
    return {"etc/environment": "".join(f"{line}\n" for line in lines), "etc/rc": "".join(f"{line}\n" for line in rc)}


def saved_environment(image: Image, own: str, original: Callable[[], Mapping[str, str]]) -> str:
    """Returns the /etc/environment to save: the image's ENV, and then the container's `own` file.

    As in Docker, ENV wins over what the image had in that file, which `original` gives. What the container has set
    there wins over ENV.
    """
    in_file = variables(own)
    differing = [name for name in image.env if name in in_file and in_file[name] != image.env[name]]
    before = original() if differing else {}
    changed = {name for name in differing if in_file[name] != before.get(name)}
    env = {name: value for name, value in image.env.items() if name not in changed}
    lines = [f"{line}\n" for line in own.split("\n") if line and not variables(line).keys() & env.keys()]
    return settings_files(replace(image, env=env))["etc/environment"] + "".join(lines)
