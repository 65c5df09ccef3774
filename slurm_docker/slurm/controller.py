"""Asks the Slurm controller for a job's GRES on one node, where a step's first task runs, and if a job has ended."""

import contextlib
import functools
import importlib.util
import re
import subprocess
import sys
import threading
from typing import NamedTuple

from ..common.errors import SdockerError
from ..common.units import parse_ranges
from . import conf

SECONDS = 20
# A node's ranks all start at once, and the others take the first one's answer.
_ASKING = threading.Lock()
# In a child, because importing pyslurm changes dlopen's flags and a Slurm call can exit the process.
PYSLURM = """
import sys; sys.path[:] = sys.argv[3:]
import pyslurm
gres = pyslurm.Job.load(int(sys.argv[1])).get_resource_layout_per_node()[sys.argv[2]]["gres"]
print(",".join(entry["indexes"] for name, entry in gres.items() if name.split(":")[0] == "gpu"))
"""


def _run(argv: list[str], **variables: str) -> "subprocess.CompletedProcess[str]":
    # squeue takes filters from variables such as SQUEUE_PARTITION.
    env = {name: value for name, value in conf.environment().items() if not name.startswith("SQUEUE_")}
    env |= variables
    return subprocess.run(argv, capture_output=True, text=True, errors="replace", env=env, timeout=SECONDS, check=False)


def _ask(argv: list[str], job: int) -> str:
    try:
        done = _run(argv)
        cause = done.stderr.strip().rpartition("\n")[2]
        if done.returncode == 0:
            return done.stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise SdockerError(
        f"can't learn from Slurm which GRES job {job} has: {cause}",
        "try again; admins can make this question unnecessary with sdocker's prolog",
    )


def _gres_of(text: str, node: str) -> str:
    """Returns the node's GRES. A second line for it is refused, as that may be a part of the job's name or comment."""
    lines = re.findall(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", text, re.MULTILINE)
    own = [gres for nodes, gres in lines if conf.includes(nodes, node)]
    if len(own) != 1:
        raise SdockerError(f"`scontrol show job --details` has {len(own)} lines for {node}, not one")
    return str(own[0])


class Share(NamedTuple):
    """What a job has of one GRES on a node. Only devices with files have indices."""

    amount: int = 0
    indices: tuple[int, ...] = ()


def parse_shares(text: str, node: str) -> dict[str, Share]:
    shares: dict[str, Share] = {}
    for name, detail in re.findall(r"(?:^|,)([\w-]+)[^,(]*\(([^)]*)\)", _gres_of(text, node)):
        amount, indices = Share()
        if detail.startswith("IDX:") and detail != "IDX:N/A":
            indices = parse_ranges(detail.removeprefix("IDX:"))
            amount = len(indices)
        elif counted := re.fullmatch(r"CNT:([0-9]+)([KMGTP]?)", detail):
            amount = int(counted[1]) * 1024 ** " KMGTP".index(counted[2] or " ")
        elif "/" in detail:
            indices = tuple(index for index, part in enumerate(detail.split(",")) if not part.startswith("0/"))
            amount = sum(map(int, re.findall(r"([0-9]{1,9})/", detail)))
        before = shares.get(name.lower(), Share())
        shares[name.lower()] = Share(before.amount + amount, tuple(sorted({*before.indices, *indices})))
    return shares


def parse_scontrol(text: str, node: str) -> tuple[int, ...]:
    shares = parse_shares(text, node)
    return tuple(sorted({index for name in ("gpu", "shard", "mps") for index in shares.get(name, Share()).indices}))


def _details(job: int) -> str:
    text = _ask(["scontrol", "show", "job", "--details", str(job)], job)
    if not all(record.startswith("JobId=") for record in text.strip().split("\n\n")):
        raise SdockerError(f"job {job}'s description has an empty line", "take it out of the job's name or comment")
    # The id of an array's last task is the array's too, and lists all of its tasks.
    return "\n".join(record for record in text.split("\n\n") if record.startswith(f"JobId={job} "))


def by_scontrol(job: int, node: str) -> tuple[int, ...]:
    return parse_scontrol(_details(job), node)


@functools.cache
def _shares(job: int, node: str, _attempt: int) -> dict[str, Share]:
    return parse_shares(_details(job), node)


def shares(job: int, node: str, run: int) -> dict[str, Share]:
    """Returns the job's share of each GRES. `run` tells a requeued job's runs apart."""
    with _ASKING:
        return _shares(job, node, run)


def by_pyslurm(job: int, node: str) -> tuple[int, ...]:
    text = _ask([sys.executable, "-I", "-c", PYSLURM, str(job), node, *filter(None, sys.path)], job)
    return tuple(sorted(parse_ranges(text.replace("N/A", ""))))


def gpu_indices(job: int, node: str) -> tuple[int, ...]:
    if importlib.util.find_spec("pyslurm"):
        try:
            # It can't parse shards, so only an answer with GPUs in it is final.
            if found := by_pyslurm(job, node):
                return found
        except (SdockerError, ValueError):
            pass  # Most likely built for another Slurm.
    return by_scontrol(job, node)


def current_jobs() -> set[str] | None:
    """Returns the numbers of the cluster's jobs that have not ended, or None if Slurm doesn't say."""
    argv = ["squeue", "--all", "--noheader", "--states=RUNNING,SUSPENDED,COMPLETING,STOPPED,CONFIGURING", "--format=%A"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if (done := _run(argv)).returncode == 0:
            return {*done.stdout.split()}
    return None


class Job(NamedTuple):
    uid: int
    # In seconds since 1970.
    start: int
    nodes: str


def jobs_with_nodes() -> list[Job] | None:
    """Returns the jobs that may have processes, or None if Slurm doesn't say. A machine without Slurm has none."""
    states = "--states=RUNNING,SUSPENDED,COMPLETING,STOPPED"
    try:
        done = _run(["squeue", "--all", "--noheader", states, "--format=%U %S %N"], SLURM_TIME_FORMAT="%s")
        lines = [line.split(" ") for line in done.stdout.splitlines()]
        return None if done.returncode else [Job(int(uid), int(start), nodes) for uid, start, nodes in lines]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@functools.lru_cache(maxsize=256)
def _first_node(job: int, step: str, _attempt: int) -> str:
    number, plus, _ = step.partition("+")
    # Each part of a heterogeneous job is a job, and the step need not have all of them.
    parts = _run(["squeue", "--all", "--noheader", f"--jobs={job}", "--Format=HetJobIDSet:999"]).stdout.split()[:1]
    for each in parse_ranges(parts[0]) if parts and parts[0][0].isdigit() else [job]:
        layout = _run(["sattach", "--layout", f"{each}.{number}+0" if plus else f"{each}.{number}"]).stdout
        if match := re.search(r"Node \d+ \((\S+)\), \d+ task\(s\):(?: \d+)* 0\b", layout):
            return match[1]
    raise SdockerError(f"`sattach --layout` doesn't know step {job}.{step}")


def first_node(job: int, step: str, run: int) -> str:
    """Returns the node of a step's first task. `run` tells a requeued job's runs apart."""
    try:
        with _ASKING:
            return _first_node(job, step, run)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SdockerError(f"can't ask Slurm: {error}") from None
