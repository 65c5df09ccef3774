"""The options of a task in a heterogeneous step whose parts have different ones. The plugin has sent each part's."""

import contextlib
import re
from collections.abc import Mapping

from ..common.errors import SdockerError
from ..common.units import parse_ranges

PASSED = "SDOCKER_SPANK_"
PART = "SLURM_SDOCKER_PART"
# For each part of srun's command line its --het-group, if it has one, with colons between.
PARTS = f"{PART}S"
# Set for a part that saves to another path than the first part does.
OWN_SAVE = f"{PART}_OWN_SAVE"
# What the plugin passes beside the options.
OTHER_KEYS = ("PREFIX", "COMMAND")


def _own_group(env: Mapping[str, str]) -> int | None:
    title = re.search(r"\[(\d+)\.\d+(?:\+(\d+))?", env.get(f"{PASSED}TITLE", ""))
    if title is None:
        return None
    if title[2]:
        return int(title[2])
    # Each part of a heterogeneous job is a job. srun still writes PACK where it has made the job itself.
    names = (re.fullmatch(r"SLURM_JOB_ID_(?:HET|PACK)_GROUP_(\d+)", name) for name in env if env[name] == title[1])
    return next((int(name[1]) for name in names if name), None)


def _readings(env: Mapping[str, str]) -> int:
    """Returns how many times Slurm had read options when it had read those of this task's group."""
    group = _own_group(env)
    parts = env[PARTS].split(":")
    with contextlib.suppress(ValueError):
        groups: list[int] = []
        for index, text in enumerate(parts):
            # A part without --het-group is the group of its position.
            groups += sorted(parse_ranges(text)) or [index]
        return groups.index(-1 if group is None else group) + 1
    raise SdockerError(
        "can't tell which part of the heterogeneous step this task belongs to",
        "put `sdocker run IMAGE` before each part's command, in place of the options",
    )


def with_own_options(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables, with the options of this task's part.

    A part that names an image or a container starts afresh. Any other goes on from the part before it.
    """
    if PARTS not in env:
        return dict(env)
    own: dict[str, str] = {}
    for start in (f"{PART}{index}_" for index in range(_readings(env))):
        given = {name.removeprefix(start): value for name, value in env.items() if name.startswith(start)}
        own = given if {"IMAGE", "NAME"} & {*given} else own | given
    own |= {key: env[PASSED + key] for key in OTHER_KEYS if PASSED + key in env}
    others = {name: value for name, value in env.items() if not name.startswith((PASSED, "SLURM_SDOCKER_"))}
    if own.get("SAVE", "") != env.get(f"{PART}0_SAVE", ""):
        others[OWN_SAVE] = "1"
    return others | {PASSED + key: value for key, value in own.items()}
