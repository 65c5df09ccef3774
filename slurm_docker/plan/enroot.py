"""How enroot's squashfs files keep an image's settings: in /etc/environment and /etc/rc."""

import contextlib
import re
import shlex

from ..common.frozen import replace
from ..wire.values import Image

QUOTED = re.compile(r"""(["']).*\1""")


def settings(environment: str, rc: str) -> Image:
    """A script that isn't in enroot's own form is run as the entrypoint that it is there."""
    variables = re.findall(r"^[ \t]*(?:export )?([^\s=#]+)=(.*?)\r?$", environment, re.MULTILINE)
    directory = re.search(r'^cd "(/[^"]*)" && unset OLDPWD', rc, re.MULTILINE)
    env = {name: value[1:-1] if QUOTED.fullmatch(value) else value for name, value in variables}
    # enroot has no such setting, so it is a comment of ours.
    user = re.search(r"^# user: (\S+)$", rc, re.MULTILINE)
    image = Image("", "", env, workdir=directory[1] if directory else "", user=user[1] if user else "")
    usual = re.search(r'^\s*exec (.*?)"\$@"\nelse\n\s*exec (.*)\nfi\s*\Z', rc, re.MULTILINE | re.DOTALL)
    with contextlib.suppress(ValueError):
        if usual:
            entrypoint, whole = map(shlex.split, usual.groups())
            return replace(image, entrypoint=tuple(filter(None, entrypoint)), command=tuple(whole[len(entrypoint) :]))
    return replace(image, entrypoint=("/bin/sh", "/etc/rc")) if directory else replace(image, command=("/bin/sh",))


def settings_files(image: Image) -> dict[str, str]:
    directory = re.sub(r'(["$`\\])', r"\\\1", image.workdir or "/")
    rc = [
        *[f"# user: {image.user}"] * bool(re.fullmatch(r"\S+", image.user)),
        f'cd "{directory}" && unset OLDPWD || exit 1',
        "if [ $# -gt 0 ]; then",
        f'    exec {shlex.join(image.entrypoint)} "$@"',
        "else",
        f"    exec {shlex.join([*image.entrypoint, *image.command])}",
        "fi",
    ]
    # Reading takes one pair of quotes off.
    values = {name: f'"{value}"' if QUOTED.fullmatch(value) else value for name, value in image.env.items()}
    lines = [f"{name}={value}" for name, value in values.items() if "\n" not in value]
    return {"etc/environment": "".join(f"{line}\n" for line in lines), "etc/rc": "".join(f"{line}\n" for line in rc)}
