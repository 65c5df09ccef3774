"""Reads a task's command line and gets its container, so that the task itself never starts Python.

sdockerd keeps this module loaded in a fork server. A child of that joins the task's cgroups, and becomes the
user before it reads a byte from entry.c. It answers with what the shim's client needs, or with an exit status.
In any case that is out of the ordinary it just ends, and entry.c then starts Python in the task.
A child can import nothing, so what other modules import lazily is imported here.
"""

import contextlib
import csv  # noqa: F401
import glob  # noqa: F401
import hashlib  # noqa: F401
import os
import pwd
import socket
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .. import shim
from ..client import observe, sources
from ..client import run as client
from ..client.callbacks import User
from ..client.site import Site
from ..common import kernel
from ..common.errors import SdockerError, report
from ..privileged import children, forkserver, mounter, process, syscalls
from ..slurm import controller  # noqa: F401
from ..wire import operations, protocol, shim_protocol  # noqa: F401
from ..wire.helpers import ActForTask
from . import flags, parts, run, spank
from .options import parse

# A file may be a pipe or one of the task's descriptors, and a limit is read from the process itself.
FOR_THE_TASK = ("--env-file", "--label-file", "--ulimit", "--help", "--json")
MAX_BYTES = 4 * 1024 * 1024
# The answers, as entry.c has them.
STARTED, STARTED_WITHOUT_STDIN, FAILED = b"S", b"N", b"F"


def _decline() -> NoReturn:
    os._exit(0)


class FindingUser(User):
    def fetch(self, *_: Any) -> NoReturn:
        """Fetching takes the task's logins, and has to end when the task is signalled."""
        _decline()


def _take_tasks_place(task: socket.socket) -> tuple[list[str], dict[str, str], int]:
    """Returns the program and its arguments, the variables, and the task's stderr."""
    data, directory, errors, root = socket.recv_fds(task, 1, 4)[1]
    if not os.path.samestat(os.fstat(root), os.stat("/")):
        _decline()
    os.fchdir(directory)
    if (size := os.fstat(data).st_size) > MAX_BYTES:
        _decline()
    mask, parent, count, *words = os.fsdecode(os.pread(data, size, 0)).split("\0")
    host = dict(entry.split("=", 1) for entry in words[int(count) :] if "=" in entry[1:])
    os.umask(int(mask))
    # Setting each in the C library too would take a millisecond, and nothing here reads them there.
    os.environ = host | {observe.PARENT: parent}  # type: ignore[assignment]  # noqa: B003
    return words[: int(count)], host, errors


def _wanted(words: Sequence[str], host: Mapping[str, str]) -> tuple[client.ContainerSpec, bytes]:
    program, *sys.argv = words
    arguments = sys.argv[1:]
    if program == "sdocker-spank":
        if parts.PARTS in host:
            _decline()
        return spank.build([*filter(None, [host.get(f"{parts.PASSED}COMMAND")]), *arguments], host), STARTED
    options, rest = parse(flags.RUN, arguments[1:], "run")
    if any(name in options for name in FOR_THE_TASK) or "".join(rest[:1]).startswith(("/dev/", "/proc/")):
        _decline()
    return run.from_words(options, rest, host, arguments[1:]), STARTED_WITHOUT_STDIN if run.closes_stdin(
        options
    ) else STARTED


def _act(job: ActForTask) -> NoReturn:
    process.join_cgroups(job.cgroup_files, job.membership)
    # sdockerd is spared by the OOM killer, and a user's process must not be.
    with contextlib.suppress(PermissionError):
        kernel.write("/proc/self/oom_score_adj", b"0")
    syscalls.enter_namespace(job.caller.mount_namespace)
    os.close(job.caller.mount_namespace)
    children.become(job.caller.identity, None, job.caller.hard_limits)
    mounter.forbid_imports()
    task, daemon = socket.socket(fileno=job.task), socket.socket(fileno=0)
    pid = struct.unpack("=iII", task.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    os.sched_setaffinity(0, os.sched_getaffinity(pid))
    words, host, errors = _take_tasks_place(task)
    # Until it is clear that the task won't do all this again.
    os.dup2(os.memfd_create("warnings"), 2)
    wanted, answer = _wanted(words, host)
    if client.needs_the_task(wanted):
        _decline()
    sources.check(wanted.request.mounts, wanted.creatable)
    warnings = os.pread(2, 65536, 0)
    os.dup2(errors, 2)
    os.write(2, warnings)
    try:
        node = Site(FindingUser(quiet=wanted.request.quiet), lambda: daemon)
        monitor, spec, options = client.start_for(pid, wanted, host, node)
    except protocol.Hangup:
        _decline()
    except SdockerError as error:
        report(error)
        task.send(FAILED)
    else:
        socket.send_fds(
            task, [answer + f"{options}\0{shim.PROGRAM}\0".encode()], [monitor, shim_protocol.as_file(spec)]
        )
    os._exit(0)


def _act_or_decline(job: ActForTask) -> NoReturn:
    try:
        _act(job)
    finally:
        _decline()


def _warm_up() -> None:
    """What is compiled or loaded at its first use is then shared by all children."""
    host = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "a[1-2]"}
    with contextlib.suppress(SdockerError, OSError, KeyError):
        pwd.getpwuid(0)
        _wanted(["sdocker", "sdocker", "run", "--rm", "-v", "/a:/b", "-e", "A=1", "image", "true"], host)
        _wanted(["sdocker-spank", "sdocker-spank", "true"], host | {f"{parts.PASSED}IMAGE": "image"})


def main() -> None:
    _warm_up()
    forkserver.serve({ActForTask: _act_or_decline})
