"""Kept containers in a store. Each has a record, and an image that has its files as they were at its last save."""

import contextlib
import os
import re

from ..common.errors import NotFound, SdockerError
from ..common.frozen import replace
from ..plan import references
from ..wire import schema
from ..wire.files import Unreadable
from ..wire.lasting import Kept
from ..wire.operations import ContainerInfo
from . import cleanup, configs, lasting
from .index import Store, listed

KILLED = 137


def directory_of(store: Store, name: str) -> str:
    return f"{store.path}/kept/{name}"


def _image_ids(directory: str) -> list[str]:
    return [f"sha256:{name}" for name in listed(f"{directory}/images")]


def read(directory: str) -> Kept:
    name, images = os.path.basename(directory), " or ".join(each[7:19] for each in _image_ids(directory))
    hint = f"its files are in the image {images}: `sdocker tag` that, `sdocker rm {name}`, and `run --keep` the tag"
    return lasting.read(Kept, directory, hint)


def find(store: Store, text: str) -> str | None:
    """Returns the directory of the one that has this name, or whose ID starts with these 12 or more digits."""
    directories = lasting.directories(f"{store.path}/kept")
    if (directory := directory_of(store, text.removeprefix("/"))) in directories:
        return directory
    if re.fullmatch(r"[0-9a-f]{12,64}", text):
        for directory in directories:
            with contextlib.suppress(Unreadable):
                if read(directory).id.startswith(text):
                    return directory
    return None


def name_taken(name: str) -> SdockerError:
    hint = f"go on with it by `sdocker start -ai {name}`, or remove it with `sdocker rm {name}`"
    return lasting.InUse(f'the name "{name}" is already in use by a kept container', hint)


def create(store: Store, record: Kept) -> str:
    """Makes a kept container, and returns its directory. The caller must have a Writer open."""
    directory = directory_of(store, record.name)
    if not lasting.create(directory, record, [f"images/{record.image[-64:]}"]):
        raise name_taken(record.name)
    return directory


def update(directory: str, pin: str, record: Kept) -> None:
    """For the job that has this pin. If the record names a new image, that job has a Writer."""
    with lasting.writing(directory):
        if os.path.basename(pin) not in listed(f"{directory}/pins"):
            raise SdockerError(f"this job no longer has {record.name}", "Slurm has taken the job for ended")
        os.makedirs(f"{directory}/images/{record.image[-64:]}", exist_ok=True)
        lasting.write(directory, record)


def _is_known_by_id(record: Kept, image_id: str) -> bool:
    """Whether it is a base that the user has named by its ID. That may have no name, and is still theirs to remove."""
    text = record.line.arguments[0]
    return references.is_id(text) and image_id[-64:].startswith(text.removeprefix("sha256:"))


def free_earlier(directory: str) -> None:
    """Frees the images of its earlier saves. While something else is written to the store, that has to wait."""
    store, record = lasting.store_of(directory), read(directory)
    for image_id in _image_ids(directory):
        if image_id != record.image:
            os.rmdir(mark := f"{directory}/images/{image_id[-64:]}")
            if not _is_known_by_id(record, image_id) and cleanup.collect(store, image_id) is None:
                os.mkdir(mark)


def in_use(directory: str) -> SdockerError:
    by = ", ".join(map(str, lasting.users(directory))) or "a job"
    name = os.path.basename(directory)
    hint = "end that job, or give the command there: srun --jobid=JOB --overlap sdocker ..."
    return lasting.InUse(f"the kept container {name} is in use by {by}", hint)


def remove(directory: str) -> None:
    images = _image_ids(directory)
    with contextlib.suppress(Unreadable):
        record = read(directory)
        images = [each for each in images if not _is_known_by_id(record, each)]
    if not lasting.set_aside(directory):
        raise in_use(directory)
    lasting.empty_trash(os.path.dirname(directory))
    with lasting.writing(directory):
        for image_id in images:
            cleanup.collect(lasting.store_of(directory), image_id)


def info(directory: str) -> ContainerInfo:
    """Returns it as `ps` and `inspect` show it outside the job that runs it."""
    record = read(directory)
    try:
        shown = schema.load(ContainerInfo, record.shown)
    except SdockerError:
        raise NotFound(f"{record.name} was last run by another release", "start it once to describe it") from None
    plan = replace(shown.plan, image=replace(shown.plan.image, id=record.image))
    shown = replace(shown, plan=plan, pid=0)
    if record.job and not lasting.users(directory):
        ended = configs.stamp(record.saved).replace("Z", "+00:00")
        return replace(shown, state="exited", status=KILLED, ended=ended)
    return shown
