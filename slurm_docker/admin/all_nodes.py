"""`sdocker doctor --all-nodes`: starts a container with the plugin on each node."""

import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ..common.errors import SdockerError
from ..plan.model import EMPTY_IMAGE, INSIDE
from ..slurm import conf
from ..wire.values import Finding
from . import slurm_checks

WAIT_SECONDS = 10
AT_ONCE = 16
# On the host there is no such file.
PROGRAM = f"{INSIDE}/shim"


def _run(argv: list[str]) -> "subprocess.CompletedProcess[str]":
    try:
        # Direct mode would hide that a node allows no user namespaces.
        env = {"SDOCKER_MODE": "site", **conf.environment()}
        null = subprocess.DEVNULL
        return subprocess.run(argv, stdin=null, capture_output=True, text=True, errors="replace", env=env, check=False)
    except OSError as error:
        raise SdockerError(f"can't run {argv[0]}: {error.strerror}", "run this on a node of the cluster") from None


def _try(node: str, partition: str, prefix: str) -> Finding:
    options = [f"--nodelist={node}", f"--partition={partition}", "--nodes=1", "--ntasks=1", "--time=2", "--chdir=/"]
    options += [f"--immediate={WAIT_SECONDS}", "--job-name=sdocker-doctor", f"--{prefix}-image={EMPTY_IMAGE}"]
    done = _run(["srun", "--quiet", *options, PROGRAM, "report"])
    said = done.stderr.strip().partition("\n")[0]
    if done.returncode == 0:
        return Finding(node, "ok", f"--{prefix}-image starts a container")
    if "execve(): " in done.stderr:
        detail = f"it lacks the plugin, so a batch script with --{prefix}-image can run on the host"
        return Finding(node, "fail", detail, f"drain it; then {slurm_checks.INSTALL} there")
    if "Unable to allocate" in done.stderr or "not available" in done.stderr:
        return Finding(node, "skip", f"no job started within {WAIT_SECONDS} s: {said}", "run `sdocker doctor` there")
    return Finding(node, "fail", said or f"srun ended with status {done.returncode}", "run `sdocker doctor` there")


def examine() -> Iterator[Finding]:
    if "SLURM_JOB_ID" in os.environ:
        raise SdockerError("--all-nodes starts a job on each node", "run it outside a job")
    listed = _run(["sinfo", "--all", "--noheader", "--Node", "--format=%N %R"])
    if listed.returncode:
        raise SdockerError(f"sinfo failed: {listed.stderr.strip()}", "run this on a node of the cluster")
    partitions: dict[str, str] = {}
    for node, partition in map(str.split, listed.stdout.splitlines()):
        partitions.setdefault(node, partition)
    prefix = slurm_checks.option_prefix()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield from pool.map(lambda node: _try(node, partitions[node], prefix), partitions)
