"""`sdocker launch`: the hosts, hostfiles and variables for a launcher in a container, and its `ssh`."""

import getopt
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from ..common.errors import SdockerError
from ..common.frozen import dataclass
from ..common.itself import SELF
from ..slurm import conf
from . import ranks

DIRECTORY = "/etc/mpi"
# With these, a launcher would use Slurm itself, and a rank would take itself for srun's only task.
HIDDEN = (
    r"SLURM_(?!JOB_|ARRAY_|SUBMIT_|CLUSTER_NAME|RESTART_COUNT)\w+|"
    r"(HYDRA|I_MPI_HYDRA)_(BOOTSTRAP|LAUNCHER)\w*|PMIX?_(?!MCA_)\w+"
)
# What srun would read from the job's environment, and apply to our one task for each node.
PER_TASK = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|\w+_PER_TASK|\w+_PER_GPU|\w+_BIND\w*|GPUS|DISTRIBUTION|EXACT|EXCLUSIVE|LABELIO|EXPORT_ENV)"
    r"|(SLURM_SPANK_)?_SLURM_SPANK_OPTION_sdocker_\w+|(PYXIS|SDOCKER)_CONTAINER_\w+"
)
SSH_OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"


@dataclass(frozen=True)
class Host:
    name: str
    node: str
    tasks: int
    slots: int


def _check_one_part(env: Mapping[str, str]) -> None:
    """Refuses a heterogeneous job, but not one that has only inherited the variables of such a job."""
    parts = {value for name, value in env.items() if re.fullmatch(r"SLURM_JOB_ID_(HET|PACK)_GROUP_\d+", name)}
    if len(parts) > 1 and env.get("SLURM_JOB_ID") in parts:
        raise SdockerError(
            f"`sdocker launch` can't span the {len(parts)} parts of a heterogeneous job",
            "start the ranks with srun: srun --mpi=pmix sdocker run IMAGE APP : sdocker run IMAGE APP",
        )


def _tasks_per_node(env: Mapping[str, str]) -> list[tuple[str, int]]:
    _check_one_part(env)
    nodes = conf.expand(env.get("SLURM_JOB_NODELIST", ""))
    if not nodes:
        raise SdockerError("`sdocker launch` needs an allocation", "run it in an sbatch script, or after salloc")
    runs = re.findall(r"([0-9]{1,6})(?:\(x([0-9]{1,6})\))?", env.get("SLURM_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    if len(counts) != len(nodes):
        raise SdockerError(
            f"SLURM_TASKS_PER_NODE={env.get('SLURM_TASKS_PER_NODE', '')} doesn't fit the job's {len(nodes)} nodes",
            "leave srun out: `sdocker launch` starts the tasks itself",
        )
    return list(zip(nodes, counts, strict=True))


def hosts(env: Mapping[str, str], slots: int, workers: str) -> list[Host]:
    """Returns a host for each node. Open MPI hangs if two of its daemons with ranks have the same hostname.

    Under the names of `workers`, no host looks local, so no rank starts in the launcher's own container.
    """
    return [
        Host(f"{workers}-{index}" if workers else node, node, tasks, tasks * slots)
        for index, (node, tasks) in enumerate(_tasks_per_node(env))
    ]


def files(known: Sequence[Host]) -> dict[str, str]:
    """Returns the hostfiles' texts, by the paths that Kubeflow's operator gives them."""
    with_colons = [f"{host.name}:{host.slots}" for host in known]
    return {
        f"{DIRECTORY}/hostfile": "".join(f"{host.name} slots={host.slots}\n" for host in known),
        f"{DIRECTORY}/hostfile.hydra": "".join(f"{line}\n" for line in with_colons),
        f"{DIRECTORY}/discover_hosts.sh": "#!/bin/sh\n"
        + "".join(f"echo {shlex.quote(line)}\n" for line in with_colons),
    }


def variables(env: Mapping[str, str], known: Sequence[Host]) -> dict[str, str]:
    """Returns the launcher's variables for Open MPI 4 and 5, MPICH, Intel MPI and pdsh."""
    hostfile = f"{DIRECTORY}/hostfile"
    hydra = f"{DIRECTORY}/hostfile.hydra"
    found = {
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "PRTE_MCA_prte_default_hostfile": hostfile,
        # A daemon that detached would end its container.
        "OMPI_MCA_orte_leave_session_attached": "1",
        "PRTE_MCA_prte_leave_session_attached": "1",
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "HYDRA_HOST_FILE": hydra,
        "HYDRA_RMK": "user",
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": "/usr/local/bin/ssh",
        "I_MPI_HYDRA_HOST_FILE": hydra,
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "PDSH_RCMD_TYPE": "ssh",
        "PDSH_SSH_ARGS": "%h",
    }
    if known[0].slots > len(os.sched_getaffinity(0)):
        # Open MPI would refuse to bind more ranks than there are CPUs.
        found |= {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
    return found | ranks.EARLY_LOOKUPS | ranks.rendezvous(env, known[0].node, "launch")


def _whole_node(host: Host, env: Mapping[str, str]) -> list[str]:
    if (conf.release() or "") >= "23.11":
        return ["--external-launcher"]
    # --whole alone would give the step the GPUs of one task.
    kind, colon, each = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")
    if not each.isdecimal():
        return ["--whole"]
    return ["--whole", f"--gpus={kind}{colon}{int(each) * host.tasks}"]


def on_node(host: Host, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Returns srun's words and environment for one task that has all that the job has on a node."""
    options = [
        "--quiet",
        "--nodes=1",
        "--ntasks=1",
        f"--nodelist={host.node}",
        "--overlap",
        "--mpi=none",
        "--cpu-bind=none",
    ]
    kept = {name: value for name, value in env.items() if not PER_TASK.fullmatch(name)}
    return ["srun", *options, "--export=ALL", *_whole_node(host, env)], kept


def parse_ssh(arguments: Sequence[str], known: Sequence[Host]) -> tuple[Host, str, bool]:
    """Returns the host, the shell command, and whether stdin is passed on."""
    try:
        # As in OpenSSH, options can follow the host too.
        before, rest = getopt.getopt([*arguments], SSH_OPTIONS)
        after, command = getopt.getopt(rest[1:], SSH_OPTIONS)
    except getopt.GetoptError as error:
        raise SdockerError(f"ssh: {error}", "write ssh HOST COMMAND") from None
    options = {option for option, _ in before + after}
    if not command or options & {"-L", "-R", "-D", "-W", "-N", "-f", "-s"}:
        raise SdockerError("this ssh only runs a command on one of the job's nodes", "write ssh HOST COMMAND")
    name = rest[0].rpartition("@")[2]
    for host in known:
        if host.name in (name, name.partition(".")[0]):
            return host, " ".join(command), "-n" not in options
    raise SdockerError(f"ssh: {name} is not in {DIRECTORY}/hostfile", "for other hosts, use the image's /usr/bin/ssh")


def remote_shell(
    known: Sequence[Host], run_words: Sequence[str], arguments: Sequence[str], env: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Returns the step that stands for `ssh HOST COMMAND`, which has a container like the launcher's."""
    host, command, with_stdin = parse_ssh(arguments, known)
    srun, kept = on_node(host, ranks.rendezvous(env, known[0].node, "launch") | dict(env))
    worker = [*SELF, "launch", "--worker", *run_words, "sh", "-c", command]
    return [*srun, *([] if with_stdin else ["--input=none"]), *worker], kept
