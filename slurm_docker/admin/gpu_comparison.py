"""`sdocker doctor --gpu-test`: runs gpu_probe.py in the task and in a container, and compares what the two found."""

import glob
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import __version__
from ..common.errors import SdockerError
from ..common.itself import SELF
from ..plan.model import EMPTY_IMAGE
from ..slurm import conf
from ..wire import config
from ..wire.values import Finding, Gpu
from . import device_checks, isolation

PROBE = f"{os.path.dirname(__file__)}/gpu_probe.py"
# These must get into the container by sdocker's own way.
DRIVERS = re.compile(r"libcuda|libnv|_nvidia\.so")
# The container has only NVIDIA's, so the task should load no other driver either.
ONLY_NVIDIA = {"VK_LOADER_DRIVERS_SELECT": "*nvidia*"}
CHECKS = {"nvml": "NVML", "cuda": "cuInit", "kernel": "a kernel", "egl": "EGL", "vulkan": "Vulkan"}
REPORT = "report this, with the whole output, as a bug in sdocker"
SECONDS = 120


def _probe(argv: Sequence[str], where: str) -> Any:
    try:
        done = subprocess.run(
            argv, capture_output=True, text=True, errors="replace", env=os.environ | ONLY_NVIDIA, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SdockerError(f"the test took more than {SECONDS} s {where}", "does nvidia-smi answer?") from None
    if done.returncode:
        said = " ".join(done.stderr.split())[-500:] or f"status {done.returncode}"
        raise SdockerError(f"the test did not run {where}: {said}", "`sdocker doctor` checks this node")
    return json.loads(done.stdout.splitlines()[-1])


def _copy_program(native: Mapping[str, Any], top: str) -> list[str]:
    """Copies Python and all that the probe has loaded but the driver. Returns the command that runs it at /probe."""
    standard = os.path.realpath(sysconfig.get_path("stdlib"))
    copies = {f"lib/{os.path.basename(path)}": path for path in native["libraries"] if not DRIVERS.search(path)}
    for path in native["modules"]:
        name = os.path.relpath(os.path.realpath(path), standard)
        copies[f"modules/{os.path.basename(path) if path.endswith('.so') or path == PROBE else name}"] = path
    for name, path in {**copies, "python": sys.executable}.items():
        os.makedirs(os.path.dirname(f"{top}/{name}"), exist_ok=True)
        shutil.copy(path, f"{top}/{name}")
    loader = next(name for name in copies if re.match(r"lib/ld(-|64)", name))
    return [f"/probe/{loader}", "--library-path", "/probe/lib", "/probe/python", "-S", "/probe/modules/gpu_probe.py"]


def _in_container(native: Mapping[str, Any]) -> Any:
    # Here, since the policy's mount roots are likelier to allow it than /tmp.
    with tempfile.TemporaryDirectory(prefix=".sdocker-gpu-test-", dir="." if os.access(".", os.W_OK) else None) as top:
        command = _copy_program(native, top)
        flags = ["--rm", "--no-mount-cwd", f"--volume={os.path.abspath(top)}:/probe:ro"]
        flags += ["--env=PYTHONHOME=/probe", "--env=PYTHONPATH=/probe/modules", "--env=NVIDIA_DRIVER_CAPABILITIES=all"]
        return _probe([*SELF, "run", "--quiet", *flags, EMPTY_IMAGE, *command], "in a container")


def _shown(result: Mapping[str, Any]) -> str:
    return str(result.get("missing") or result.get("failed") or ", ".join(result["found"]) or "no GPU")


def compared(check: str, native: Mapping[str, Any], inside: Mapping[str, Any]) -> Finding:
    what = CHECKS[check]
    is_optional = check in ("egl", "vulkan")
    if "missing" in native or (is_optional and not native.get("found")):
        return Finding(check, "skip", f"not run, as the task itself can't use {what}: {_shown(native)}")
    if not native.get("found"):
        return Finding(check, "fail", f"{what} fails without a container: {_shown(native)}", "check the node's driver")
    if inside != native:
        return Finding(check, "fail", f"the task has {_shown(native)}, but a container {_shown(inside)}", REPORT)
    return Finding(check, "ok", f"{what}, the same in both: {_shown(inside)}")


def _others(own: Sequence[Gpu], native: Sequence[str], inside: Sequence[str]) -> Finding:
    others = sorted({*glob.glob("/dev/nvidia[0-9]*")} - {gpu.device for gpu in own})
    if opened := [path for path in others if path in inside]:
        return Finding("others", "fail", f"a container can open {', '.join(opened)}, which is not the task's", REPORT)
    if opened := [path for path in others if path in native]:
        detail = f"a container can't open {', '.join(opened)}, but the task itself can"
        return Finding("others", "warn", detail, "set ConstrainDevices=yes in cgroup.conf")
    if not others:
        return Finding("others", "skip", "the task has all of the node's GPUs", "ask for fewer, if it has several")
    return Finding("others", "ok", f"neither the task nor a container can open {', '.join(others)}")


def examine() -> Iterator[Finding]:
    mode, own = isolation.own_gpus() if "SLURM_JOB_ID" in os.environ else ("", ())
    if not own or own[0].vendor != "nvidia":
        raise SdockerError("--gpu-test needs a job with an NVIDIA GPU", "srun --gres=gpu:1 sdocker doctor --gpu-test")
    versions = f"sdocker {__version__} in {mode} mode, Slurm {conf.release()}, Linux {platform.release()}"
    yield Finding("node", "ok", f"{versions} on {platform.machine()}; {', '.join(gpu.name for gpu in own)}")
    findings = device_checks.examine(config.read(), mode == "direct")
    yield from (finding for finding in findings if finding.check in ("driver", "toolkit", "uvm"))
    native = _probe([sys.executable, "-I", "-S", PROBE], "in the task")
    outside = native["results"]
    inside = _in_container(native)["results"]
    yield from (compared(check, outside[check], inside[check]) for check in CHECKS)
    yield _others(own, outside["devices"]["found"], inside["devices"]["found"])
