"""Starts a container from inside a job, and compares what it has with what the task has."""

import os
import subprocess

from .. import launcher
from ..common.errors import SdockerError
from ..common.itself import SELF
from ..devices import observe
from ..plan.model import EMPTY_IMAGE, INSIDE
from ..task.run import backend
from ..wire.values import Finding, Gpu


def own_gpus() -> tuple[str, tuple[Gpu, ...]]:
    """Returns the mode in which this task's containers run, and the task's GPUs."""
    node = backend()
    return node.mode, node.gpus(observe.task(observe.environment())).gpus


def _facts(report: str) -> dict[str, list[str]]:
    facts: dict[str, list[str]] = {}
    for line in report.splitlines():
        key, _, value = line.partition(":")
        facts.setdefault("cgroup" if key.isdigit() else key, []).append(value.strip())
    return facts


def _differences(
    native: dict[str, list[str]], inside: dict[str, list[str]], devices: list[str], is_in_task: bool
) -> list[str]:
    same = {"user": "Uid", "group": "Gid", "CPUs": "Cpus_allowed_list"} | ({"cgroups": "cgroup"} if is_in_task else {})
    wrong = [name for name, key in same.items() if native[key] != inside[key]]
    if os.getuid() and (int(inside["CapPrm"][0], 16) or inside["NoNewPrivs"] != ["1"]):
        wrong.append("privileges")
    if sorted(inside.get("Present", [])) != devices or sorted(inside.get("Usable", [])) != devices:
        wrong.append("GPUs")
    return wrong


def check() -> Finding:
    if "SLURM_JOB_ID" not in os.environ:
        return Finding(
            "isolation", "skip", "not in a job", "to prove it with a container: srun --gres=gpu:1 sdocker doctor"
        )
    try:
        mode, own = own_gpus()
        devices = sorted({gpu.device for gpu in own if gpu.vendor == "nvidia"})
    except SdockerError as error:
        return Finding("isolation", "fail", error.message, error.hint)
    run = [*SELF, "run", "--gpus=all", EMPTY_IMAGE, f"{INSIDE}/shim", "report"]
    native, inside = (
        subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd="/", check=False)
        for argv in ([launcher.PROGRAM, "report"], run)
    )
    if inside.returncode:
        said = _facts(inside.stderr.replace("sdocker: ", ""))
        cause = said.get("error", [f"status {inside.returncode}"])[0]
        return Finding(
            "isolation", "fail", f"no container starts: {cause}", said.get("hint", ["mend the findings above"])[0]
        )
    if wrong := _differences(_facts(native.stdout), _facts(inside.stdout), devices, mode != "direct"):
        return Finding(
            "isolation",
            "fail",
            f"a container's {' and '.join(wrong)} differ from the task's",
            "report this as a bug in sdocker",
        )
    cpus = _facts(inside.stdout)["Cpus_allowed_list"][0]
    where = "the task's own cgroups" if mode != "direct" else "Docker's cgroups"
    return Finding(
        "isolation",
        "ok",
        f"a container ran as you in {where}, on CPUs {cpus}, with NVIDIA GPUs: {', '.join(devices) or 'none'}",
    )
