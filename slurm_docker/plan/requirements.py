"""What an image's NVIDIA_REQUIRE_* variables ask of the driver."""

import operator
import re
from collections.abc import Mapping

from ..common.errors import SdockerError

PREFIX, SWITCH = "NVIDIA_REQUIRE_", "NVIDIA_DISABLE_REQUIRE"
COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
CONDITION = re.compile(rf"(cuda|driver)({'|'.join(COMPARISONS)})([0-9]{{1,9}}(?:\.[0-9]{{1,9}}){{0,2}})")


def among(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(PREFIX) or name == SWITCH}


def _holds(condition: str, versions: Mapping[str, str], digits: int) -> bool:
    """One on the card's brand or architecture, or on an unknown version, is left to CUDA itself."""
    match = CONDITION.fullmatch(condition)
    if not match or not versions[match[1]]:
        return True
    has, wanted = ([*map(int, re.findall(r"[0-9]+", text)), 0, 0][:3] for text in (versions[match[1]], match[3]))
    length = digits if match[1] == "cuda" else 3
    return bool(COMPARISONS[match[2]](has[:length], wanted[:length]))


def _is_met(text: str, versions: Mapping[str, str], digits: int) -> bool:
    """Spaces part the alternatives, and commas the conditions of each."""
    return not text.strip() or any(
        all(_holds(each, versions, digits) for each in way.split(",")) for way in text.split()
    )


def check(env: Mapping[str, str], image: str, driver: str, cuda: str) -> tuple[str, ...]:
    """Returns a warning if only CUDA's minor version is too old, with which most programs run."""
    if env.get(SWITCH, "").lower() in ("1", "t", "true"):
        return ()
    versions = {"driver": driver, "cuda": cuda}
    warnings: tuple[str, ...] = ()
    for name, text in among(env).items():
        if name == SWITCH or name.startswith(f"{PREFIX}JETPACK") or _is_met(text, versions, digits=3):
            continue
        cause = f"{image} requires {text.split()[0][:80]}, and this node has driver {driver}, for CUDA {cuda or '?'}"
        if not _is_met(text, versions, digits=1):
            raise SdockerError(cause, f"use an image for an older CUDA, or try anyway with the variable {SWITCH}=1")
        warnings = (f"{cause}; programs that need the newer one will fail",)
    return warnings
