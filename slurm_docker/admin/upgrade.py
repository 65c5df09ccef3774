"""Clears a node of what releases 0.1 and 0.2 kept there. They had Docker make every container."""

import contextlib
import os
import re
import select
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator

from ..common.errors import SdockerError
from ..common.units import is_within
from ..direct.api import Docker, Unreachable
from ..helper import callers, directories
from ..wire import config, protocol

STATE = "/var/lib/sdocker"
RECORDS = f"{STATE}/containers"
IN_RUN = ("/run/sdocker/ended", "/run/sdocker/exec", "/run/sdocker/doors", "/run/sdocker/cgroups")
IN_WORK_DIRECTORY = ("containers", "images", "unpacked")
# Sandboxes, and the containers that kept an image's layers.
IDLE = re.compile(r"sdocker-(0|hold)-[0-9a-f]{12}")
# Images that served a hold, a job or a build. Users' private images stay, for their owners to take.
TAGS = re.compile(r"sdocker\.invalid/(hold:|[0-9]+/(job/|base:)).*")
# A record's name and its container's end with the same digits.
DIGITS = 12
STOP_SECONDS = 30


def _recorded() -> set[str]:
    names = os.listdir(RECORDS) if os.path.isdir(RECORDS) else []
    return {name[-DIGITS:] for name in names if name.startswith("sdocker-")}


def _containers(docker: Docker, ended_too: bool) -> list[str]:
    with docker.call() as client:
        names = [entry["Names"][0].lstrip("/") for entry in client.containers(all=ended_too) if entry["Names"]]
    return [name for name in names if name.startswith("sdocker-")]


def refuse_while_containers_run() -> None:
    recorded = _recorded()
    if not recorded:
        return
    try:
        names = _containers(Docker(config.read().docker), ended_too=False)
    except Unreachable as error:
        raise SdockerError(
            f"the old release's containers may still run: {RECORDS} has records, and {error.message}",
            f"start Docker; or, if the node has no jobs, remove {RECORDS}",
        ) from None
    if running := sorted(name for name in names if name[-DIGITS:] in recorded):
        raise SdockerError(
            f"containers of the old release still run: {', '.join(running[:5])}",
            "drain the node, wait for its jobs to end, and run this again",
        )


def _remove_views() -> None:
    """With Docker's containerd image store, a hold was a view of the image's snapshots."""
    own = "/run/docker/containerd/containerd.sock"
    address = own if os.path.exists(own) else "/run/containerd/containerd.sock"
    snapshots = ["ctr", f"--address={address}", "--namespace=moby", "snapshots", "--snapshotter=overlayfs"]
    listed = subprocess.run([*snapshots, "list"], capture_output=True, text=True, check=False).stdout
    for view in re.findall(r"^sdocker-hold-[0-9a-f]{64}", listed, re.MULTILINE):
        subprocess.run([*snapshots, "remove", view], capture_output=True, check=False)


def _clear_docker(docker: Docker) -> None:
    recorded = _recorded()
    with docker.call() as client:
        for name in _containers(docker, ended_too=True):
            if IDLE.fullmatch(name) or name[-DIGITS:] in recorded:
                client.remove_container(name, v=True, force=True)
        for image in client.images():
            for tag in filter(TAGS.fullmatch, image["RepoTags"] or ()):
                client.remove_image(tag, force=True)
    if "containerd" in str(docker.info.get("DriverStatus")) and shutil.which("ctr"):
        _remove_views()


def _stop_daemon() -> None:
    """The old sdockerd would replace each sandbox that we remove."""
    if os.path.isdir("/run/systemd/system"):
        subprocess.run(["systemctl", "stop", "sdockerd"], capture_output=True, check=False)
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(protocol.SOCKET) != 0:
            return
        pid = callers.credentials(connection).pid
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb") as process:
        signal.pidfd_send_signal(process.fileno(), signal.SIGTERM)
        select.select([process], [], [], STOP_SECONDS)


def remove_leftovers(dry_run: bool) -> Iterator[str]:
    """Yields the lines of its report."""
    if not os.path.isdir(RECORDS):
        return
    what = "the old release's sandboxes, holds, records and work directories"
    if dry_run:
        yield f"would remove {what}"
        return
    _stop_daemon()
    policy = config.read()
    docker = Docker(policy.docker)
    try:
        _clear_docker(docker)
    except Unreachable as error:
        yield f"kept        {what}, since {error.message}; start it, and run this again"
        return
    work = policy.images.work_directory or f"{docker.info['DockerRootDir']}/sdocker"
    paths = [f"{work}/{name}" for name in IN_WORK_DIRECTORY] if policy.images.work_directory else [work]
    # The site may have put directories of its own beside the records.
    stores = policy.stores
    named = (policy.images.work_directory, stores.cache_directory, stores.user, policy.audit.file, *stores.site)
    state = RECORDS if any(is_within(path, STATE) for path in named if path) else STATE
    # That goes last, so that a run that was interrupted is repeated.
    for path in (*paths, *IN_RUN, state):
        directories.remove(path)
    yield f"removed     {what}"
