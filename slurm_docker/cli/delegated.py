"""Reads a task's command line and gets its container, so that the task itself never starts Python.

This runs in a thread of the keeper's, which has the task's mounts but not its device filter: see common/delegation.py.
It answers entry.c with what the shim's client needs, or with an exit status. In any case that is out of the ordinary it
just hangs up, and entry.c then starts Python in the task. What other modules import lazily is imported here, so that a
keeper that is a fork of sdockerd has it already.
"""

import contextlib
import csv  # noqa: F401
import functools
import glob  # noqa: F401
import os
import socket
import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn

from .. import launcher
from ..common import delegation, syscalls
from ..common.delegation import Declined
from ..common.errors import NotFound, SdockerError, report
from ..devices import observe
from ..images import finder  # noqa: F401
from ..images.callbacks import User
from ..keeper.client import Keeper, need_of
from ..mpi import ranks
from ..rootfs import sources
from ..task import run as client
from ..wire import protocol, shim_protocol
from . import exec as exec_command
from . import flags, het_steps, is_apptainer, run, spank
from .options import parse

# A file may be a pipe or one of the task's descriptors, and a limit is read from the process itself.
FOR_THE_TASK = ("--env-file", "--label-file", "--ulimit", "--keep", "--help", "--json")
MAX_BYTES = 4 * 1024 * 1024
PATHS_PER_PROBE = 100
# The answers, as entry.c has them.
STARTED, STARTED_WITHOUT_STDIN, FAILED, PROBE, TERMINAL = b"S", b"N", b"F", b"P", b"T"


class Variables(MutableMapping[str, str]):
    """Takes the place of `os.environ`, by which the standard library too then finds a task's own."""

    def __init__(self, keepers: MutableMapping[str, str]) -> None:
        self._keepers = keepers

    def _table(self) -> MutableMapping[str, str]:
        return task.variables if (task := delegation.task.get()) else self._keepers

    def __getitem__(self, name: str) -> str:
        return self._table()[name]

    def __setitem__(self, name: str, value: str) -> None:
        self._table()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._table()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())

    def __or__(self, other: Mapping[str, str]) -> dict[str, str]:
        return {**self, **other}

    def copy(self) -> dict[str, str]:
        return {**self}


class DelegatedUser(User):
    def fetch(self, *_: Any) -> NoReturn:
        """Fetching takes the task's logins, and has to end when the task is signalled."""
        raise Declined

    def inventory(self) -> NoReturn:
        raise Declined


def _probe(task: socket.socket, paths: Sequence[str]) -> list[tuple[int, int]]:
    errors = b""
    for start in range(0, len(paths), PATHS_PER_PROBE):
        some = paths[start : start + PATHS_PER_PROBE]
        task.sendall(PROBE + b"\0".join(map(os.fsencode, some)))
        errors += task.recv(2 * len(some), socket.MSG_WAITALL)
    return [*zip(errors[::2], errors[1::2], strict=True)]


def _terminal(task: socket.socket) -> bytes:
    task.sendall(TERMINAL)
    return task.recv(1)


def _described(task: socket.socket, pid: int, data: int, warnings: list[bytes]) -> tuple[delegation.Task, list[str]]:
    """Takes on the task's umask. Returns the task, and the program with its arguments."""
    size = os.fstat(data).st_size
    if size > MAX_BYTES:
        raise Declined
    mask, parent, programs, count, *words = os.fsdecode(os.pread(data, size, 0)).split("\0")
    # Another installation's program may be of another release.
    if programs != os.path.realpath(os.path.dirname(sys.executable)) and programs != launcher.scripts_directory():
        raise Declined
    os.umask(int(mask))
    program, called, *arguments = words[: int(count)]
    host = dict(entry.split("=", 1) for entry in words[int(count) :] if "=" in entry[1:])
    questions = functools.partial(_probe, task), functools.partial(_terminal, task)
    return delegation.Task(pid, int(parent), called, host, warnings.append, *questions), [program, *arguments]


def _wanted(words: Sequence[str], host: Mapping[str, str]) -> tuple[client.ContainerSpec, bytes]:
    program, *arguments = words
    if program == "sdocker-spank":
        if het_steps.PARTS in host or spank.Settings(host).text("SAVE"):
            raise Declined
        return spank.build(spank.own_command(arguments, host), host), STARTED
    if is_apptainer():
        # Only a job that uses these names pays for loading this.
        from .apptainer import actions, split

        verb, rest, is_quiet = split(arguments, host)
        if verb not in ("exec", "run", "shell"):
            raise Declined
        return actions.from_words(verb, rest, host, is_quiet), STARTED
    options, rest = parse(flags.EXEC if arguments[0] == "exec" else flags.RUN, arguments[1:], arguments[0])
    if any(name in options for name in FOR_THE_TASK) or "".join(rest[:1]).startswith(("/dev/", "/proc/")):
        raise Declined
    answer = STARTED_WITHOUT_STDIN if run.closes_stdin(options) else STARTED
    if arguments[0] == "exec":
        return exec_command.build(options, rest, host), answer
    return run.from_words(options, rest, host, arguments[1:]), answer


def _speak(task: socket.socket, keeper: socket.socket, pid: int, is_lasting: bool, held: contextlib.ExitStack) -> None:
    fds = socket.recv_fds(task, 1, 4)[1]
    held.callback(protocol.close_all, fds)
    for fd in fds:
        os.set_inheritable(fd, False)
    data, directory, errors, root = fds
    if not os.path.samestat(os.fstat(root), os.stat("/")):
        raise Declined
    syscalls.unshare(syscalls.DIRECTORIES)
    os.fchdir(directory)
    # They wait until it is clear that the task won't do all this again.
    warnings: list[bytes] = []
    described, words = _described(task, pid, data, warnings)
    delegation.task.set(described)
    host = described.variables
    wanted, answer = _wanted(words, host)
    is_misplaced = need_of(wanted.request) != "step" and not is_lasting
    if client.needs_the_task(wanted) or ranks.has_own_order(host) or is_misplaced:
        raise Declined
    sources.check(wanted.request.mounts, wanted.process.creatable)
    if warnings:
        os.write(errors, b"".join(warnings))
    if answer == STARTED_WITHOUT_STDIN:
        described = described._replace(terminal=lambda: observe.NO_TERMINAL)
    delegation.task.set(described._replace(write=lambda lines: os.write(errors, lines)))
    node = Keeper(DelegatedUser(quiet=wanted.request.quiet), connection=keeper)
    held.callback(protocol.close_all, node.handles)
    try:
        handles, spec, options, container = client.start_for(pid, wanted, host, node)
    except SdockerError as error:
        # The task may find the container with another keeper, and otherwise `exec` has a status of its own for this.
        if isinstance(error, protocol.Hangup) or (isinstance(error, NotFound) and wanted.request.reuse == "guest"):
            raise Declined from None
        report(error)
        task.send(FAILED)
        return
    held.callback(protocol.close_all, handles)
    handles.insert(0, shim_protocol.as_file(spec))
    printed = container if wanted.request.detach and wanted.request.reuse != "guest" else ""
    socket.send_fds(task, [answer + f"{options}\0{launcher.PROGRAM}\0{printed}".encode()], handles)


def act(task: socket.socket, keeper: socket.socket, pid: int, is_lasting: bool) -> None:
    """Must have a thread to itself. `pid` is the task's, and `is_lasting` says whether the keeper outlasts steps."""
    if not isinstance(os.environ, Variables):
        os.environ = Variables(os.environ)  # type: ignore[assignment]  # noqa: B003
    # Whatever has gone wrong, the task meets it again, and reports it.
    with task, keeper, contextlib.suppress(Declined, Exception), contextlib.ExitStack() as held:
        _speak(task, keeper, pid, is_lasting, held)
