"""The daemon's side of the mount helper."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from ..common import mountinfo
from ..common.errors import SdockerError
from ..plan.model import Plan
from ..wire import schema
from ..wire.helpers import Attachment, DeviceNode, MountJob

SECONDS = 60
PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
HELPER = "import sys; sys.path.append(sys.argv[1]); from slurm_docker.privileged.mounter import main; main()"


def _proc_options() -> str:
    """A fresh /proc would show the processes that the host's hides."""
    options = [entry.options for entry in mountinfo.read() if entry.point == "/proc"][-1]
    return ",".join(option for option in options if option.startswith(("hidepid=", "gid=")))


def _device_node(path: str) -> DeviceNode:
    status = os.stat(path)
    return DeviceNode(path, status.st_rdev, status.st_uid, status.st_gid, status.st_mode)


def _job(plan: Plan, attachments: Sequence[Attachment]) -> MountJob:
    return MountJob(
        uid=plan.identity.uid,
        gid=plan.identity.gid,
        groups=plan.identity.groups,
        attachments=tuple(attachments),
        devices=tuple(map(_device_node, plan.device_files)),
        read_only=plan.read_only,
        owns_root=bool(plan.image.owner),
        proc_options=_proc_options() if plan.host_pid else "",
    )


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
        self.channel.sendall(schema.encode(_job(plan, attachments)))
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


class Helpers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ready: Helper | None = None

    def keep_one_ready(self) -> None:
        """For quiet moments, so that a container's start doesn't share the CPUs with Python's."""
        with self._lock:
            self._ready = self._ready or Helper()

    @contextlib.contextmanager
    def one(self) -> Iterator[Helper]:
        with self._lock:
            helper, self._ready = self._ready, None
        if helper is None or helper.process.poll() is not None:
            helper = Helper()
        try:
            yield helper
        finally:
            helper.channel.close()
            if helper.process.returncode is None:
                helper.process.kill()
                # It may be stuck in a hung file system.
                threading.Thread(target=helper.process.communicate, daemon=True).start()
