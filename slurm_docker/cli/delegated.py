"""Reads a task's command line and gets its container, so that the task itself never starts Python.

This runs in a child of the keeper's, which has the task's mounts but not its device filter. It answers entry.c with
what the shim's client needs, or with an exit status. In any case that is out of the ordinary it just ends, and entry.c
then starts Python in the task. What other modules import lazily is imported here, once for all children.
"""

import csv  # noqa: F401
import glob  # noqa: F401
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .. import launcher
from ..common.errors import SdockerError, report
from ..devices import observe
from ..images import finder  # noqa: F401
from ..images.callbacks import User
from ..keeper.client import Keeper, need_of
from ..mpi import wiring
from ..rootfs import sources
from ..task import run as client
from ..wire import addresses, protocol, shim_protocol
from . import flags, parts, run, spank
from .options import parse

# A file may be a pipe or one of the task's descriptors, and a limit is read from the process itself.
FOR_THE_TASK = ("--env-file", "--label-file", "--ulimit", "--keep", "--help", "--json")
MAX_BYTES = 4 * 1024 * 1024
PATHS_PER_PROBE = 100
# The answers, as entry.c has them.
STARTED, STARTED_WITHOUT_STDIN, FAILED, PROBE = b"S", b"N", b"F", b"P"


def _decline() -> NoReturn:
    os._exit(0)


class DelegatedUser(User):
    def fetch(self, *_: Any) -> NoReturn:
        """Fetching takes the task's logins, and has to end when the task is signalled."""
        _decline()

    def inventory(self) -> NoReturn:
        _decline()


def _probe(task: socket.socket, paths: Sequence[str]) -> list[tuple[int, int]]:
    errors = b""
    for start in range(0, len(paths), PATHS_PER_PROBE):
        some = paths[start : start + PATHS_PER_PROBE]
        task.sendall(PROBE + b"\0".join(map(os.fsencode, some)))
        errors += task.recv(2 * len(some), socket.MSG_WAITALL)
    return [*zip(errors[::2], errors[1::2], strict=True)]


def _take_tasks_place(task: socket.socket) -> tuple[list[str], dict[str, str], int]:
    """Returns the program and its arguments, the variables, and the task's stderr."""
    data, directory, errors, root = socket.recv_fds(task, 1, 4)[1]
    size = os.fstat(data).st_size
    if size > MAX_BYTES or not os.path.samestat(os.fstat(root), os.stat("/")):
        _decline()
    mask, parent, programs, count, *words = os.fsdecode(os.pread(data, size, 0)).split("\0")
    # Another installation's program may be of another release.
    if programs != os.path.realpath(os.path.dirname(sys.executable)) and programs != launcher.scripts_directory():
        _decline()
    host = dict(entry.split("=", 1) for entry in words[int(count) :] if "=" in entry[1:])
    os.fchdir(directory)
    os.umask(int(mask))
    observe.access_errors = lambda paths: _probe(task, paths)
    # Setting each in the C library too would take a millisecond, and nothing here reads them there.
    os.environ = host | {observe.PARENT: parent}  # type: ignore[assignment]  # noqa: B003
    return words[: int(count)], host, errors


def _wanted(words: Sequence[str], host: Mapping[str, str]) -> tuple[client.ContainerSpec, bytes]:
    program, *sys.argv = words
    arguments = sys.argv[1:]
    if program == "sdocker-spank":
        if parts.PARTS in host or spank.Settings(host).text("SAVE"):
            _decline()
        return spank.build(spank.own_command(arguments, host), host), STARTED
    options, rest = parse(flags.RUN, arguments[1:], "run")
    if any(name in options for name in FOR_THE_TASK) or "".join(rest[:1]).startswith(("/dev/", "/proc/")):
        _decline()
    answer = STARTED_WITHOUT_STDIN if run.closes_stdin(options) else STARTED
    return run.from_words(options, rest, host, arguments[1:]), answer


def act(task: socket.socket, keeper: socket.socket, pid: int) -> None:
    """`pid` is the task's."""
    is_lasting = os.environ[addresses.SCOPE] == addresses.JOB
    os.sched_setaffinity(0, affinity := os.sched_getaffinity(pid))
    wiring.task = str(pid)
    words, host, errors = _take_tasks_place(task)
    # Until it is clear that the task won't do all this again.
    os.dup2(os.memfd_create("warnings"), 2)
    wanted, answer = _wanted(words, host)
    is_misplaced = need_of(wanted.request) != "step" and not is_lasting
    # A keeper in a task's own cpuset can't take another task's CPUs.
    lacks_cpus = wanted.request.cpus and os.sched_getaffinity(0) != affinity
    if client.needs_the_task(wanted) or wiring.has_own_order(host) or is_misplaced or lacks_cpus:
        _decline()
    sources.check(wanted.request.mounts, wanted.process.creatable)
    warnings = os.pread(2, 65536, 0)
    os.dup2(errors, 2)
    os.write(2, warnings)
    try:
        node = Keeper(DelegatedUser(quiet=wanted.request.quiet), connection=keeper)
        fds, spec, options = client.start_for(pid, wanted, host, node)
    except protocol.Hangup:
        _decline()
    except SdockerError as error:
        report(error)
        task.send(FAILED)
    else:
        socket.send_fds(task, [answer + f"{options}\0{launcher.PROGRAM}".encode()], [*fds, shim_protocol.as_file(spec)])
