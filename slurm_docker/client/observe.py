"""What only the task itself can find out."""

import errno
import os
import zlib
from collections.abc import Mapping, Sequence

from ..common.units import clean_path
from ..mpi import wiring
from ..wire.run import MAX_CHANNELS, TaskView

SENT = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_LOCALID",
    "SLURM_STEP_GPUS",
    "SLURM_STEP_NUM_NODES",
    "SLURM_JOB_GPUS",
    "SLURM_GPUS_ON_NODE",
)
# Set where this process only speaks for the task.
PARENT = "_SDOCKER_TASKS_PARENT"


def environment() -> dict[str, str]:
    """As it was given: Python adds LC_CTYPE to its own."""
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(entry) for entry in file.read().split(b"\0")]
    return dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])


def directory(env: Mapping[str, str]) -> str:
    """By the name that the user knows, if that still leads here."""
    try:
        named = clean_path(env.get("PWD", ""))
        return named if named != "/" and os.path.exists(named) and os.path.samefile(named, ".") else os.getcwd()
    except OSError:
        return ""


def _filtered(path: str) -> bool:
    """Of a device that is closed to us: a cgroup answers EPERM, a file's mode EACCES, and neither asks the driver."""
    try:
        os.close(os.open(path, os.O_RDONLY if "-caps" in path else os.O_RDWR))
    except OSError as error:
        return error.errno == errno.EPERM
    return False


def _launch(env: Mapping[str, str], argv: Sequence[str]) -> tuple[str, str]:
    own = wiring.rank(env)
    if own is None or own.size == "1":
        return "", ""
    # Hydra names no launch, but its ranks on a node have one parent.
    return (
        f"{own.launch or os.environ.get(PARENT) or os.getppid()}:{zlib.crc32(os.fsencode(chr(0).join(argv))):x}",
        own.rank,
    )


def _numbered(directory: str, start: str) -> list[str]:
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    return sorted(f"{directory}/{name}" for name in names if name.startswith(start) and name[len(start) :].isdigit())


def _gpu_devices() -> tuple[list[str], list[str]]:
    """The node's device files, and those of them that the task may open."""
    devices = _numbered("/dev", "nvidia")
    if not devices and os.path.exists("/dev/kfd"):
        devices = _numbered("/dev/dri", "renderD")
    usable = [path for path in devices if os.access(path, os.R_OK | os.W_OK)]
    if usable:
        # A MIG instance is opened by reading these.
        caps = _numbered("/dev/nvidia-caps", "nvidia-cap")
        devices += caps
        usable += [path for path in caps if os.access(path, os.R_OK)]
    return devices, usable


def _channels() -> tuple[str, ...]:
    in_order = sorted(_numbered("/dev/nvidia-caps-imex-channels", "channel"), key=len)
    return tuple(path for path in in_order if os.access(path, os.R_OK))[:MAX_CHANNELS]


def task(env: Mapping[str, str], argv: Sequence[str] = ()) -> TaskView:
    devices, usable = _gpu_devices()
    launch, rank = _launch(env, argv)
    return TaskView(
        directory=directory(env),
        usable_devices=tuple(usable),
        filtered=any(_filtered(path) for path in devices if path not in usable),
        variables={name: env[name] for name in SENT if name in env},
        launch=launch,
        rank=rank,
        channels=_channels() if usable else (),
    )


def is_whole_job(env: Mapping[str, str]) -> bool:
    """srun names a job of its own after the command."""
    return env.get("SLURM_JOB_NAME") in ("sdocker", "docker") and env.get("ENVIRONMENT") != "BATCH"


def terminal_wanted(asked: bool) -> bool:
    """Under `srun --pty` a native task has job control unasked. Without a terminal, -t changes nothing."""
    if not os.isatty(0):
        return False
    try:
        if os.tcgetpgrp(0) != os.getpgrp():
            return False
    except OSError:
        return asked
    return asked or os.getsid(0) == os.getpid()
