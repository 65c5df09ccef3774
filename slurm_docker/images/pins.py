"""Notes in a store which images jobs are reading, and which version of an image a step has agreed on.

A pin is a symbolic link, since every shared file system makes one at once, with its text, and only if it is new.
"""

import contextlib
import json
import os
import re
import time
import zlib

from ..common import kernel
from ..common.units import architecture
from ..slurm import conf
from ..wire import schema
from ..wire.store import Version
from .index import Store, listed

# No job is taken to last longer.
LONGEST_SECONDS = 60 * 24 * 3600
MAX_UNCLEANED = 2000


def _cluster() -> str:
    # `srun --jobid` sets no SLURM_CLUSTER_NAME, and passes on whichever its caller had.
    names = conf.values("slurm.conf", "ClusterName") or [os.environ.get("SLURM_CLUSTER_NAME", "")]
    return names[-1].lower()


def _job() -> str:
    """Returns the number of this process's job. SLURM_JOB_ID is missing in an ssh login, and can be stale."""
    # Importing slurm.cgroups would slow down a task's start.
    with contextlib.suppress(OSError):
        if found := re.search(rb"/job_(\d+)/step_", kernel.read("/proc/self/cgroup")):
            return found[1].decode()
    # From Slurm 26.05 on, the path of a cgroup may lack the number.
    return os.environ.get("SLURM_JOB_ID", "0")


def own_job() -> str:
    """Returns JOB.CLUSTER, with which the names of this job's pins start."""
    return f"{_job()}.{_cluster()}"


def _link(store: Store, name: str, text: str) -> str:
    """Returns the text that the link has, which may be another's."""
    path = f"{store.path}/pins/{name}"
    with contextlib.suppress(FileNotFoundError):
        return os.readlink(path)
    make_directory(store, "pins")
    try:
        os.symlink(text, path)
    except FileExistsError:
        return os.readlink(path)
    # A user who never removes an image would otherwise collect them for ever. Cleaning asks the controller.
    if os.urandom(1) == b"\0" and len(listed(f"{store.path}/pins")) > MAX_UNCLEANED:
        remove_ended(store)
    return text


def make_directory(store: Store, name: str) -> str:
    """Makes one of a store's directories. The store is private unless its owner has made the directory."""
    os.makedirs(store.path, 0o700, exist_ok=True)
    os.makedirs(path := f"{store.path}/{name}", exist_ok=True)
    return path


def pin(store: Store, image_id: str) -> None:
    """Notes that this job reads an image. The pin's text is the first node to do so, and all others share a second."""
    job = own_job()
    node = os.uname().nodename
    # A full quota must not keep a job from starting.
    with contextlib.suppress(OSError):
        if _link(store, f"{job}.{image_id[-64:]}", node) != node:
            _link(store, f"{job}.others-{image_id[-64:]}", "other nodes")


def _of_step(name: str) -> str:
    # The parts of a heterogeneous step are in different jobs, but srun gives them the same variables.
    job = os.environ.get("SLURM_JOB_ID", "0")
    step = "-".join(os.environ.get(key, "") for key in ("SLURM_RESTART_COUNT", "SLURM_STEP_ID"))
    return f"{job}.{_cluster()}.step{step}-{architecture()}-{zlib.crc32(os.fsencode(name)):08x}"


def agree(store: Store, name: str, offer: Version) -> Version:
    """Returns the first version of a name that one of the step's tasks on this architecture has offered."""
    return schema.load(Version, json.loads(_link(store, _of_step(name), schema.encode(offer).decode())))


def forget_agreement(store: Store, name: str) -> None:
    """Lets the step agree anew, once it has given the name to another image."""
    with contextlib.suppress(OSError):
        os.unlink(f"{store.path}/pins/{_of_step(name)}")


def remove_ended(store: Store) -> None:
    from ..slurm import controller

    names = listed(f"{store.path}/pins")
    # Asked after the listing, so that a job that has just begun is in the answer.
    running = controller.current_jobs() if names else None
    cluster = _cluster()
    for name in names:
        job, _, rest = name.partition(".")
        has_ended = running is not None and rest.rpartition(".")[0].lower() == cluster and job not in running
        with contextlib.suppress(OSError):
            if has_ended or os.lstat(f"{store.path}/pins/{name}").st_mtime < time.time() - LONGEST_SECONDS:
                os.unlink(f"{store.path}/pins/{name}")


def _is_only_here(path: str) -> bool:
    try:
        return os.readlink(path) == os.uname().nodename
    except FileNotFoundError:
        return True


def pinned(store: Store) -> dict[str, str]:
    """Returns the IDs of the images that a removal here could take from a job, each with one such job."""
    own = f"{own_job()}."
    found = {}
    for name in listed(f"{store.path}/pins"):
        is_agreement = name.rpartition(".")[2].startswith("step")
        # A file that is open on this node outlasts its removal here.
        is_safe = name.startswith(own) and _is_only_here(f"{store.path}/pins/{name}")
        if not is_agreement and not is_safe:
            found[f"sha256:{name[-64:]}"] = name.partition(".")[0]
    return found
