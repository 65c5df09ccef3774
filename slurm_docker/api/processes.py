"""A container's processes, in the table that Docker's `top` gives."""

import subprocess
from collections.abc import Collection, Sequence

from ..common.errors import SdockerError


def table(pids: Collection[int], words: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """Returns the titles and the rows that the node's ps prints for these processes, given its options."""
    argv = ["ps", *(words or ["-ef"])]
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False)
    if not done.stdout:
        cause = done.stderr.strip().partition("\n")[0]
        raise SdockerError(f"{' '.join(argv)} failed: {cause}", "give options that the node's ps knows")
    head, *lines = done.stdout.splitlines()
    titles = head.split()
    if "PID" not in titles:
        raise SdockerError(f"{' '.join(argv)} prints no column PID", "add pid to its columns")
    column = titles.index("PID")
    wanted = {*map(str, pids)}
    rows = (line.split(maxsplit=len(titles) - 1) for line in lines)
    return titles, [row for row in rows if row[column:] and row[column] in wanted]
