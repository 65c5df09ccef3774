"""What an image's NVIDIA_REQUIRE_* variables ask of the driver and the GPUs."""

import operator
import re
from collections.abc import Mapping, Sequence

from ..common.errors import SdockerError
from ..wire.values import Gpu

PREFIX, SWITCH = "NVIDIA_REQUIRE_", "NVIDIA_DISABLE_REQUIRE"
COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
CONDITION = re.compile(rf"(cuda|driver|arch)({'|'.join(COMPARISONS)})([0-9]{{1,9}}(?:\.[0-9]{{1,9}}){{0,2}})")
BRAND_CONDITION = re.compile(r"brand(!?=)(.+)")


def among(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(PREFIX) or name == SWITCH}


def _holds(condition: str, facts: Mapping[str, str], digits: int) -> bool:
    """Tests one condition, with `digits` parts of CUDA's version. One on an unknown fact is left to CUDA itself."""
    if match := BRAND_CONDITION.fullmatch(condition):
        return not facts["brand"] or bool(COMPARISONS[match[1]](facts["brand"], match[2]))
    match = CONDITION.fullmatch(condition)
    if not match or not facts[match[1]]:
        return True
    has, wanted = ([*map(int, re.findall(r"[0-9]+", text)), 0, 0][:3] for text in (facts[match[1]], match[3]))
    length = digits if match[1] == "cuda" else 3
    return bool(COMPARISONS[match[2]](has[:length], wanted[:length]))


def _is_met(text: str, facts: Mapping[str, str], digits: int) -> bool:
    """Spaces part the alternatives, and commas the conditions of each."""
    ways = text.lower().split()
    return not ways or any(all(_holds(each, facts, digits) for each in way.split(",")) for way in ways)


def _described(facts: Mapping[str, str]) -> str:
    text = f"driver {facts['driver']}, for CUDA {facts['cuda'] or '?'}"
    if facts["brand"] or facts["arch"]:
        text += f", and a GPU with brand={facts['brand'] or '?'} and arch={facts['arch'] or '?'}"
    return text


def check(env: Mapping[str, str], image: str, driver: str, cuda: str, gpus: Sequence[Gpu] = ()) -> tuple[str, ...]:
    """Refuses an image unless each GPU meets its requirements.

    Returns a warning if only CUDA's minor version is too old, with which most programs run.
    """
    if env.get(SWITCH, "").lower() in ("1", "t", "true"):
        return ()
    warnings: tuple[str, ...] = ()
    for brand, arch in [(gpu.brand, gpu.arch) for gpu in gpus] or [("", "")]:
        facts = {"driver": driver, "cuda": cuda, "brand": brand, "arch": arch}
        for name, text in among(env).items():
            if name == SWITCH or name.startswith(f"{PREFIX}JETPACK") or _is_met(text, facts, digits=3):
                continue
            cause = f"{image} requires {text.split()[0][:80]}, and this node has {_described(facts)}"
            if not _is_met(text, facts, digits=1):
                hint = f"use an image for an older CUDA or another GPU, or try anyway with the variable {SWITCH}=1"
                raise SdockerError(cause, hint)
            warnings = (f"{cause}; programs that need the newer one will fail",)
    return warnings
