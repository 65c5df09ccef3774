"""A job's steps on this node, and starting one more beside them."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence

from ..common.errors import SdockerError
from . import cgroups, conf

# With these, srun would take the new step for a part of this one.
STEP_VARIABLES = ("SLURM", "SRUN", "PMI", "_SLURM", "PYXIS_", "SDOCKER_CONTAINER_", "_SDOCKER")
DEFAULT_KILL_WAIT = 30
# slurmd waits this long, even if KillWait is less.
LEAST_KILL_WAIT = 5


def start_beside(job: int, name: str, command: Sequence[str]) -> "subprocess.Popen[bytes]":
    """Starts a step on this node that takes nothing away from the job's others. Its srun's output is piped."""
    env = {
        key: value
        for key, value in conf.environment().items()
        if key == "SLURM_CONF" or not key.startswith(STEP_VARIABLES)
    }
    beside = "--external-launcher" if (conf.release() or "99") >= "23.11" else "--overlap"
    argv = ["srun", f"--jobid={job}", f"--nodelist={conf.node_name()}", "--nodes=1", "--ntasks=1", beside]
    argv += ["--mpi=none", "--input=none", "--chdir=/", f"--job-name={name}", *command]
    try:
        return subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise SdockerError(f"can't run srun: {error.strerror}", "put Slurm's commands on PATH") from None


def kill_wait() -> int:
    """Returns the seconds between Slurm's SIGTERM and its SIGKILL at a job's end."""
    value = "".join(conf.values("slurm.conf", "KillWait")[-1:])
    return max(int(value) if value.isdecimal() else DEFAULT_KILL_WAIT, LEAST_KILL_WAIT)


def _processes(cgroup: str) -> Iterator[int]:
    for directory in cgroups.tree(cgroup):
        yield from cgroups.pids(directory)


def _is_stepd(pid: int | str) -> bool:
    return cgroups.read(f"/proc/{pid}/comm") == "slurmstepd"


def tasks(step_cgroup: str) -> set[int]:
    """Returns the processes that slurmstepd has started: a batch script, or the extern step's `sleep`."""
    found = set()
    for pid in _processes(step_cgroup):
        fields = cgroups.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
        if fields and _is_stepd(fields[1]) and not _is_stepd(pid):
            found.add(pid)
    return found


def own_processes_elsewhere(step_cgroup: str) -> set[int]:
    """Returns this user's processes in the job's other steps, apart from the extern step."""
    job = os.path.dirname(step_cgroup)
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(job):
            if name.startswith("step_") and name not in ("step_extern", os.path.basename(step_cgroup)):
                found |= {pid for pid in _processes(f"{job}/{name}") if _is_ours(pid)}
    return found


def _is_ours(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
