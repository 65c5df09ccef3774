"""Notes in a store which images jobs are reading, and which version of an image a step has agreed on.

A pin is a symbolic link, since every shared file system makes one at once, with its text, and only if it is new.
"""

import contextlib
import json
import os
import time
import zlib

from ..wire import schema
from ..wire.store import Version
from .index import Store, listed

# No job is taken to last longer.
LONGEST_SECONDS = 60 * 24 * 3600


def _job() -> str:
    return f"{os.environ.get('SLURM_JOB_ID', '0')}.{os.environ.get('SLURM_CLUSTER_NAME', '')}"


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
    # A user who never removes an image would otherwise collect them for ever.
    if os.urandom(1) == b"\0":
        remove_ended(store)
    return text


def make_directory(store: Store, name: str) -> str:
    """A store is private unless its owner has made the directory."""
    os.makedirs(store.path, 0o700, exist_ok=True)
    os.makedirs(path := f"{store.path}/{name}", exist_ok=True)
    return path


def pin(store: Store, image_id: str) -> None:
    """A full quota must not keep a job from starting."""
    with contextlib.suppress(OSError):
        _link(store, f"{_job()}.{image_id[-64:]}", image_id)


def _of_step(name: str) -> str:
    step = "-".join(os.environ.get(key, "") for key in ("SLURM_RESTART_COUNT", "SLURM_STEP_ID"))
    return f"{_job()}.step{step}-{zlib.crc32(os.fsencode(name)):08x}"


def agree(store: Store, name: str, offer: Version) -> Version:
    return schema.load(Version, json.loads(_link(store, _of_step(name), schema.encode(offer).decode())))


def forget_agreement(store: Store, name: str) -> None:
    """A step that gives the name to another image means that one from then on."""
    with contextlib.suppress(OSError):
        os.unlink(f"{store.path}/pins/{_of_step(name)}")


def remove_ended(store: Store) -> None:
    from ..slurm import conf, controller

    names = listed(f"{store.path}/pins")
    # Asked after the listing, so that a job that has just begun is in the answer.
    running = controller.current_jobs() if names else None
    cluster = "".join(conf.values("slurm.conf", "ClusterName")[-1:]).lower()
    for name in names:
        job, _, rest = name.partition(".")
        has_ended = running is not None and rest.rpartition(".")[0].lower() == cluster and job not in running
        with contextlib.suppress(OSError):
            if has_ended or os.lstat(f"{store.path}/pins/{name}").st_mtime < time.time() - LONGEST_SECONDS:
                os.unlink(f"{store.path}/pins/{name}")


def pinned(store: Store) -> dict[str, str]:
    """The IDs of the images that jobs may be reading, each with one such job."""
    # A file that is open on this node outlasts its removal.
    own = f"{_job()}." if os.environ.get("SLURM_JOB_NUM_NODES") == "1" else "/"
    names = [name for name in listed(f"{store.path}/pins") if ".step" not in name and not name.startswith(own)]
    return {f"sha256:{name[-64:]}": name.partition(".")[0] for name in names}
