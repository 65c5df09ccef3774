"""What only the task itself can find out."""

import errno
import os
import zlib
from collections.abc import Mapping, Sequence

from ..common import delegation
from ..common.units import clean_path
from ..mpi import ranks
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
    "PMIX_NAMESPACE",
)
# As entry.c has them.
NO_TERMINAL, NOT_CONTROLLING, BACKGROUND, FOREGROUND, SESSION_LEADER = b"N", b"O", b"B", b"F", b"L"


def environment() -> dict[str, str]:
    """Returns the variables that this process was started with. os.environ has an LC_CTYPE of Python's too."""
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(entry) for entry in file.read().split(b"\0")]
    return dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])


def directory(env: Mapping[str, str]) -> str:
    """Returns the current directory, by the name in PWD if that still leads to it."""
    try:
        named = clean_path(env.get("PWD", ""))
        return named if named != "/" and os.path.exists(named) and os.path.samefile(named, ".") else os.getcwd()
    except OSError:
        return ""


def _own_access_errors(paths: Sequence[str]) -> list[tuple[int, int]]:
    def error(path: str, mode: int) -> int:
        if os.access(path, mode):
            return 0
        # `access` hides its errno. Opening a device that is closed to us gives the same, and never reaches the driver.
        try:
            os.close(os.open(path, os.O_RDONLY if mode == os.R_OK else os.O_WRONLY))
        except OSError as refusal:
            return refusal.errno or errno.EACCES
        return 0

    return [(error(path, os.R_OK), error(path, os.W_OK)) for path in paths]


def access_errors(paths: Sequence[str]) -> list[tuple[int, int]]:
    """Returns the errnos that the task gets for reading and for writing each. A cgroup answers EPERM, a mode EACCES."""
    speaks_for = delegation.task.get()
    return speaks_for.access_errors(paths) if speaks_for else _own_access_errors(paths)


def _launch(env: Mapping[str, str], argv: Sequence[str]) -> tuple[str, str]:
    own = ranks.rank(env)
    if own is None or own.size == "1":
        return "", ""
    # Hydra names no launch, but its ranks on a node have one parent.
    parent = speaks_for.parent if (speaks_for := delegation.task.get()) else os.getppid()
    command = zlib.crc32(os.fsencode("\0".join(argv)))
    return f"{own.launch or parent}:{command:x}", own.rank


def _numbered(directory: str, start: str) -> list[str]:
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    return sorted(f"{directory}/{name}" for name in names if name.startswith(start) and name[len(start) :].isdigit())


def _gpu_devices() -> tuple[list[str], bool]:
    """Returns the device files that the task may open, and whether a cgroup keeps it from any other."""
    devices = _numbered("/dev", "nvidia")
    if not devices and os.path.exists("/dev/kfd"):
        devices = _numbered("/dev/dri", "renderD")
    errors = {
        path: reading or writing for path, (reading, writing) in zip(devices, access_errors(devices), strict=True)
    }
    if 0 in errors.values():
        # A MIG instance is opened by reading these.
        caps = _numbered("/dev/nvidia-caps", "nvidia-cap")
        errors |= {path: reading for path, (reading, _) in zip(caps, access_errors(caps), strict=True)}
    return [path for path, error in errors.items() if not error], errno.EPERM in errors.values()


def _channels() -> tuple[str, ...]:
    paths = sorted(_numbered("/dev/nvidia-caps-imex-channels", "channel"), key=len)
    return tuple(path for path, (error, _) in zip(paths, access_errors(paths), strict=True) if not error)[:MAX_CHANNELS]


def task(env: Mapping[str, str], argv: Sequence[str] = ()) -> TaskView:
    usable, filtered = _gpu_devices()
    launch, rank = _launch(env, argv)
    return TaskView(
        directory=directory(env),
        usable_devices=tuple(usable),
        filtered=filtered,
        variables={name: env[name] for name in SENT if name in env},
        launch=launch,
        rank=rank,
        channels=_channels() if usable else (),
    )


def is_whole_job(env: Mapping[str, str]) -> bool:
    """srun names a job of its own after the command."""
    return env.get("SLURM_JOB_NAME") in ("sdocker", "docker") and env.get("ENVIRONMENT") != "BATCH"


def terminal() -> bytes:
    """Returns how the task stands to the terminal on its stdin."""
    if speaks_for := delegation.task.get():
        return speaks_for.terminal()
    if not os.isatty(0):
        return NO_TERMINAL
    try:
        if os.tcgetpgrp(0) != os.getpgrp():
            return BACKGROUND
    except OSError:
        return NOT_CONTROLLING
    return SESSION_LEADER if os.getsid(0) == os.getpid() else FOREGROUND


def terminal_wanted(asked: bool) -> bool:
    """Under `srun --pty` a native task has job control unasked. Without a terminal, -t changes nothing."""
    state = terminal()
    return state == SESSION_LEADER or (asked and state in (FOREGROUND, NOT_CONTROLLING))
