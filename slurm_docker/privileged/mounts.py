"""The daemon's side of the mount helper."""

import collections
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from ..common import mountinfo
from ..common.errors import SdockerError
from ..common.frozen import dataclass
from ..plan.model import Plan
from ..wire.values import Mount

SECONDS = 60
PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
HELPER = "import sys; sys.path.append(sys.argv[1]); from slurm_docker.privileged.mounter import main; main()"


@dataclass(frozen=True)
class Attachment:
    mount: Mount
    # The caller's O_PATH descriptor, for a bind.
    handle: int | None = None
    is_file: bool = False
    is_device: bool = False


def _proc_options() -> str:
    """A fresh /proc would show the processes that the host's hides."""
    options = [entry.options for entry in mountinfo.read() if entry.point == "/proc"][-1]
    return ",".join(option for option in options if option.startswith(("hidepid=", "gid=")))


def _job(plan: Plan, attachments: Sequence[Attachment]) -> bytes:
    devices = {path: os.stat(path) for path in plan.device_files}
    job = {
        "uid": plan.identity.uid,
        "gid": plan.identity.gid,
        "groups": plan.identity.groups,
        "mounts": [{**vars(a.mount), "is_file": a.is_file, "is_device": a.is_device} for a in attachments],
        "devices": {path: [s.st_rdev, s.st_uid, s.st_gid, s.st_mode] for path, s in devices.items()},
        "read_only": plan.read_only,
        "owned": bool(plan.image.owner),
        "proc_options": _proc_options() if plan.host_pid else "",
    }
    return json.dumps(job).encode()


class Helper:
    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", HELPER, PACKAGES],
                stdin=theirs.fileno(),
                stderr=subprocess.PIPE,
                env={},
            )

    def attach(
        self, plan: Plan, attachments: Sequence[Attachment], caller_namespace: int, container_namespace: int
    ) -> None:
        handles = [attachment.handle for attachment in attachments if attachment.handle is not None]
        socket.send_fds(self.channel, [b" "], [caller_namespace, container_namespace, *handles])
        self.channel.sendall(_job(plan, attachments))
        self.channel.close()
        try:
            _, errors = self.process.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            raise SdockerError(f"mounting took more than {SECONDS} s", "does one of the file systems hang?") from None
        if self.process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or "the mount helper died"
            raise SdockerError(
                cause, "check the mounts' targets; one inside another mount must exist or be yours to create"
            )


_ready: collections.deque[Helper] = collections.deque()
_starting = threading.Lock()


def keep_one_ready() -> None:
    """For quiet moments, so that a container's start doesn't share the CPUs with Python's."""
    with _starting:
        if not _ready:
            _ready.append(Helper())


@contextlib.contextmanager
def helper() -> Iterator[Helper]:
    with _starting:
        started = _ready.pop() if _ready else None
    if started is None or started.process.poll() is not None:
        started = Helper()
    try:
        yield started
    finally:
        started.channel.close()
        if started.process.returncode is None:
            started.process.kill()
            # It may be stuck in a hung file system.
            threading.Thread(target=started.process.communicate, daemon=True).start()
