"""The command line and environment of a task. This half of the plan never leaves the user's processes."""

import functools
import os
import re
from collections.abc import Mapping

from ..common.errors import SdockerError
from ..common.frozen import dataclass, field
from ..common.units import as_os_text, clean_path, is_within
from ..wire.run import Description
from . import front_ends, gpus
from .model import APPTAINER_LIBRARIES, DRIVER_LIBRARIES, IN_PLACE_PROGRAMS, OUTSIDE_COMMANDS, is_in_place

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# An image's variable, with a shell and the scripts that it is to source before each command. See plan/scripts.py.
SCRIPTS = "SDOCKER_SCRIPTS"
# As words, since compiling them into patterns would be a twentieth of each rank's start.
FAMILIES = "SLURM SLURMD SRUN PMI PMIX OMPI PRTE HYDRA HYDI MPI MPICH MPIR I_MPI NCCL TORCH_NCCL GLOO UCX FI OMP RCCL"
STARTS = tuple(f"{family}_" for family in (*FAMILIES.split(), "CUDA_MPS", "__GLX", "__NV"))
RANK_NAMES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
NAMES = ("TERM", "COLORTERM", *RANK_NAMES)
# A sandbox gets only those that describe the job and the rank. Slurm's others include SLURM_JWT.
JOBS_STARTS = (
    *(f"SLURM_{start}" for start in ("JOB_", "STEP_", "ARRAY_", "HET_", "CPUS_", "GPUS", "MEM_PER_", "NTASKS")),
    *("PMI_", "PMIX_", "OMPI_", "MPI_LOCAL"),
)
JOBS_NAMES = (
    *(f"SLURM_{name}" for name in ("JOBID", "STEPID", "PROCID", "LOCALID", "NODEID", "GTIDS", "NNODES", "NPROCS")),
    *("SLURM_NODELIST", "SLURM_TASKS_PER_NODE", "SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT", "SLURM_MPI_TYPE"),
    *("SLURMD_NODENAME", *RANK_NAMES),
)
PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
# These count the host's GPUs, so they are wrong inside whoever set them.
HOST_GPU_NUMBERS = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)
# Where the task has these, what they name is mounted.
SCRATCH_VARIABLES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR", "SLURM_TMPDIR")
SITE_FILE_VARIABLES = ("NCCL_TOPO_FILE", "NCCL_CONF_FILE", "NCCL_GRAPH_FILE")
# Programs fail if one of these names a path that is missing, and do well without it. So it goes in only with a mount.
PATH_VARIABLES = {
    *(*SCRATCH_VARIABLES, *SITE_FILE_VARIABLES, "SHELL", "BASH_ENV", "ENV", "LOCPATH", "TERMINFO", "TZDIR"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSH_AUTH_SOCK"),
    *("PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "CUDA_HOME", "CUDA_PATH", "CC", "CXX", "FC"),
    *("XDG_RUNTIME_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
}
PATH_ENDS = ("_ROOT", "_HOME", "_PREFIX", "_DIR", "_BIN", "_LIB", "_INCLUDE", "_PROVIDER_PATH", "_component_path")


@dataclass(frozen=True)
class Command:
    arguments: tuple[str, ...] = ()
    # None keeps the image's entrypoint and default command; "" clears both.
    entrypoint: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    # Variables of the task's that go in beside the usual ones, under the image's own.
    base_env: dict[str, str] = field(default_factory=dict)
    # Variables that are set only where nothing else sets them. `-e NAME=` leaves one out.
    defaults: dict[str, str] = field(default_factory=dict)
    # A pattern for variables of the task's that are to stay outside.
    hidden: str = ""
    tty: bool = False
    # The names in `env` that the user did not give, which stay out of a sandbox that the task joins.
    unasked: tuple[str, ...] = ()
    # As Apptainer's --env: set after the image's scripts and over all others, and evaluated as in double quotes.
    evaluated: dict[str, str] = field(default_factory=dict)
    # As under `apptainer run`: the arguments of an image that was made of Docker's are evaluated in that way too.
    evaluates_arguments: bool = False


def argv(command: Command, plan: Description) -> list[str]:
    if command.entrypoint is None:
        words = [*plan.image.entrypoint, *(command.arguments or plan.image.command)]
    else:
        words = [*filter(None, [command.entrypoint]), *command.arguments]
    if not words:
        raise SdockerError(f"no command was given, and {plan.image.name} has no default", "name one after the image")
    return words


@functools.lru_cache(maxsize=1024)
def _is_inherited(name: str) -> bool:
    # Paths into the host's MPI would break the image's, and the plugin's options would start a container in this one.
    if name.startswith("SLURM_SPANK_") or (name.endswith(PATH_ENDS) and name != "SLURM_SUBMIT_DIR"):
        return False
    return (name.startswith(STARTS) and name.isidentifier()) or name in NAMES or name.lower() in PROXIES


def search_paths(plan: Description) -> list[tuple[str, str]]:
    """Returns each directory that a variable must list, after that variable's name."""
    wanted = []
    if plan.route == "binds":
        # For a loader that reads no cache.
        wanted += [("LD_LIBRARY_PATH", DRIVER_LIBRARIES), ("PATH", "/usr/bin")]
    if plan.outside_commands:
        wanted.append(("PATH", OUTSIDE_COMMANDS))
    if plan.front_end == "apptainer":
        wanted.append(("LD_LIBRARY_PATH", APPTAINER_LIBRARIES))
    if is_in_place(plan.image) and (plan.gpus or plan.outside_commands):
        wanted.append(("PATH", IN_PLACE_PROGRAMS))
    return wanted


def with_search_paths(env: dict[str, str], plan: Description) -> dict[str, str]:
    for name, directory in search_paths(plan):
        if directory not in env.get(name, "").split(":"):
            env = env | {name: ":".join(filter(None, [env.get(name), directory]))}
    return env


def _inherited(command: Command, host: Mapping[str, str]) -> dict[str, str]:
    is_hidden = re.compile(command.hidden).fullmatch
    return {name: value for name, value in host.items() if _is_inherited(name) and not is_hidden(name)}


def _usable(passed: Mapping[str, str], plan: Description) -> dict[str, str]:
    there = ["/tmp", "/var/tmp", "/dev/shm", "/bin/sh", *(mount.target for mount in plan.mounts)]
    trees = [mount.target for mount in plan.mounts if mount.kind == "bind"]

    def is_missing(path: str) -> bool:
        return path.startswith("/") and clean_path(path) not in there and not is_within(clean_path(path), *trees)

    return {name: value for name, value in passed.items() if name not in PATH_VARIABLES or not is_missing(value)}


def _defaults(command: Command, plan: Description) -> dict[str, str]:
    env = {**command.defaults}
    # A PMIx server knows a rank by its ids, and only munge can tell it the real ones.
    shown = plan.account or plan.identity
    if (shown.uid, shown.gid) != (plan.identity.uid, plan.identity.gid) and "PMIX_MCA_psec" in env:
        env["PMIX_MCA_psec"] = "munge"
    return env


def as_text(env: Mapping[str, str]) -> dict[str, str]:
    return {as_os_text(name): as_os_text(value) for name, value in env.items()}


def _like_the_tasks(command: Command, plan: Description, host: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that lie between the defaults and the user's, each layer over the one before."""
    env = {**_usable(command.base_env, plan), "PATH": DEFAULT_PATH}
    env |= as_text(plan.image.env | plan.site_env)
    env |= _usable(_inherited(command, host), plan)
    login = "root" if plan.root else (plan.account or plan.identity).name
    return env | {"HOME": plan.identity.home, "USER": login, "LOGNAME": login, "PWD": plan.workdir}


def _like_dockers(command: Command, plan: Description, host: Mapping[str, str]) -> dict[str, str]:
    """Returns those for a sandbox."""
    env = {
        "PATH": DEFAULT_PATH,
        "HOSTNAME": plan.hostname or os.uname().nodename,
        "HOME": (plan.account or plan.identity).home or "/",
    }
    if command.tty:
        env["TERM"] = "xterm"
    # The launcher passes on the descriptor that PMI_FD names, so an image must not choose it.
    env |= {name: value for name, value in as_text(plan.image.env).items() if name != "PMI_FD"}
    inherited = _inherited(command, host)
    return env | {name: inherited[name] for name in inherited if name.startswith(JOBS_STARTS) or name in JOBS_NAMES}


def environment(command: Command, plan: Description, host: Mapping[str, str]) -> dict[str, str]:
    env = _defaults(command, plan)
    if front_ends.is_sandbox(plan.front_end):
        env |= _like_dockers(command, plan, host)
        env |= {name: value for name, value in command.env.items() if name not in command.unasked}
    elif plan.front_end == "apptainer":
        from . import apptainer

        env |= apptainer.variables(command, plan) | command.env
    else:
        env |= _like_the_tasks(command, plan, host) | command.env
    env = {name: value for name, value in env.items() if value or name not in command.defaults}
    env = {name: value for name, value in env.items() if name not in HOST_GPU_NUMBERS}
    env |= plan.engine_env
    env["SDOCKER_GPU_UUIDS"] = ",".join(gpu.uuid for gpu in plan.gpus)
    env |= gpus.variables(plan.route, plan.joined_gpus if plan.joins else gpus.indices_inside(plan.gpus))
    env |= plan.resource_env
    env.pop(SCRIPTS, None)
    return with_search_paths(env, plan)


def with_scripts(
    command: Command, plan: Description, words: list[str], env: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Returns what to execute, and its environment, so that an Apptainer image's scripts take effect."""
    if SCRIPTS not in plan.image.env and not command.evaluated and not command.evaluates_arguments:
        return words, env
    from . import scripts

    return scripts.applied(command, plan, words, env)
