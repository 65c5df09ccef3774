"""What a rank needs from the launcher that started it: srun, Open MPI's mpirun, or Hydra's mpiexec."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..common import delegation, kernel
from ..slurm.conf import expand
from ..wire.values import Mount

# Below Linux's ephemeral ports. The count is prime, so nearby jobs and steps never meet.
FIRST_PORT, PORTS = 20000, 9973
# If a rank dies while a peer is looking it up, the PMIx 5.0 server in mpirun can crash or deadlock.
# With this, jobs of up to that many ranks do their look-ups in MPI_Init.
EARLY_LOOKUPS = {"OMPI_MCA_mpi_add_procs_cutoff": "1024"}


class Rank(NamedTuple):
    size: str
    rank: str
    local_rank: str
    # The same on every node, and different for each launch where the launcher tells.
    launch: str
    nodes: str


def _own_cgroups() -> str:
    return os.fsdecode(kernel.read(f"/proc/{delegation.pid() or 'self'}/cgroup"))


def rank(env: Mapping[str, str]) -> Rank | None:
    """Returns this process's rank, or None if no launcher started it.

    mpirun's variables come first, because its ranks run inside one of Slurm's steps.
    """

    def read(*names: str) -> Rank:
        return Rank(*(env.get(name, "") for name in names))

    if "OMPI_COMM_WORLD_RANK" in env:
        world = (f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_RANK"))
        return read(*world, "PMIX_NAMESPACE", "SLURM_JOB_NODELIST")
    if "MPI_LOCALRANKID" in env:
        return read("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "PMI_KVSNAME", "SLURM_JOB_NODELIST")
    # The batch and interactive steps have numbers just below 2**32.
    is_step = re.fullmatch(r"[0-9]{1,9}", env.get("SLURM_STEP_ID", "")) and "SLURM_STEP_NUM_TASKS" in env
    # A script that was submitted from a step has that step's variables.
    if is_step and "/step_batch" not in _own_cgroups():
        return read("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST")
    return None


def _is_mpiruns(env: Mapping[str, str]) -> bool:
    return "OMPI_COMM_WORLD_RANK" in env or "MPI_LOCALRANKID" in env


def has_own_order(env: Mapping[str, str]) -> bool:
    """Whether this is a step whose ranks need not follow its list of nodes, which Slurm always sorts."""
    if _is_mpiruns(env) or env.get("SLURM_STEP_NUM_NODES", "1") == "1":
        return False
    is_heterogeneous = "SLURM_HET_SIZE" in env or re.search(r"/step_\d+\+", _own_cgroups())
    return bool(is_heterogeneous) or env.get("SLURM_DISTRIBUTION", "").startswith("arbitrary")


def is_first_of_mpirun(env: Mapping[str, str]) -> bool:
    own = rank(env) if _is_mpiruns(env) else None
    return own is not None and own.rank == "0" and len(expand(own.nodes)) > 1


def rendezvous(env: Mapping[str, str], nodes: str, launch: str) -> dict[str, str]:
    """Returns the variables that say where torch.distributed's rank 0 listens."""
    job = env.get("SLURM_JOB_ID", "")
    first = expand(nodes)[:1]
    if not job.isdecimal() or not first:
        return {}
    step = int(launch) if launch.isdecimal() else zlib.crc32(os.fsencode(launch))
    return {"MASTER_ADDR": first[0], "MASTER_PORT": str(FIRST_PORT + (int(job) * 1009 + step) % PORTS)}


def without_docker_bridges(env: Mapping[str, str], argv: Sequence[str]) -> dict[str, str]:
    """docker0 has the same address on every node, and Open MPI hangs trying to reach others through it."""
    # Open MPI refuses an exclusion beside an inclusion, and horovodrun always makes one.
    if re.search(r"_if_(in|ex)clude|horovodrun", " ".join([*env, *argv])):
        return {}
    bridges = sorted(name for name in os.listdir("/sys/class/net") if re.fullmatch(r"docker\w*|br-[0-9a-f]{12}", name))
    return {"OMPI_MCA_btl_tcp_if_exclude": ",".join(["lo", *bridges])} if bridges else {}


def variables(env: Mapping[str, str], argv: Sequence[str]) -> dict[str, str]:
    """Returns a rank's default variables. Whatever the user or the image sets wins over them."""
    defaults = without_docker_bridges(env, argv)
    if "PMIX_NAMESPACE" in env:
        # The image's PMIx may lack munge, and can't read the shared memory of another version's server.
        defaults |= {"PMIX_MCA_psec": "native", "PMIX_MCA_gds": "hash"}
    if "OMPI_COMM_WORLD_RANK" in env:
        defaults |= EARLY_LOOKUPS
    if own := rank(env):
        defaults |= {"WORLD_SIZE": own.size, "RANK": own.rank, "LOCAL_RANK": own.local_rank}
        defaults |= rendezvous(env, own.nodes, own.launch)
    return defaults


def mounts(env: Mapping[str, str]) -> list[Mount]:
    """Returns mounts of the PMIx server's directories. The planner keeps only those that are a launcher's."""
    if "PMIX_NAMESPACE" not in env:
        return []
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    base = env.get("SLURM_PMIX_TMPDIR") or "/tmp"
    paths = [
        env.get("PMIX_SERVER_TMPDIR", ""),
        f"{base}/spmix_appdir_{os.getuid()}_{step}",
        f"{base}/spmix_appdir_{step}",
    ]
    return [
        Mount("bind", path, path, origin="launcher")
        for path in map(os.path.normpath, paths)
        if path.startswith("/") and os.path.isdir(path)
    ]
