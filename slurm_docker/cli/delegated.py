"""Reads a task's command line and gets its container, so that the task itself never starts Python.

This runs in the keeper's thread for that task, which has the task's mounts but not its device filter: see
common/delegation.py. It answers entry.c with what the shim's client needs, or with an exit status. In any case that is
out of the ordinary it just hangs up, and entry.c then starts Python in the task. What other modules import lazily is
imported here, so that a keeper that is a fork of sdockerd has it already.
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
from ..common.errors import NotFound, SdockerError, report, tell
from ..devices import observe
from ..images import finder  # noqa: F401
from ..images.callbacks import User
from ..keeper.client import need_of, with_volumes_located
from ..keeper.connection import Connection
from ..mpi import ranks
from ..rootfs import sources
from ..task import run as client
from ..wire import protocol, schema, shim_protocol
from ..wire.run import Description, RunRequest, Sources, Started
from ..wire.values import Image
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


@functools.cache
def _own_programs() -> tuple[str, str]:
    return os.path.realpath(os.path.dirname(sys.executable)), launcher.scripts_directory()


def _read_task(connection: Connection, data: int) -> tuple[delegation.Task, int, list[str]]:
    """Returns the task, its umask, and its program with the arguments. `data` is the file from entry.c."""
    size = os.fstat(data).st_size
    if size > MAX_BYTES:
        raise Declined
    mask, parent, programs, count, *words = os.fsdecode(os.pread(data, size, 0)).split("\0")
    # Another installation's program may be of another release.
    if programs not in _own_programs():
        raise Declined
    program, called, *arguments = words[: int(count)]
    host = dict([entry.split("=", 1) for entry in words[int(count) :] if "=" in entry[1:]])
    probe = functools.partial(_probe, connection.socket)
    terminal = functools.partial(_terminal, connection.socket)
    task = delegation.Task(connection.pid, int(parent), called, host, lambda _: None, probe, terminal)
    return task, int(mask), [program, *arguments]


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


@contextlib.contextmanager
def _too_late_to_decline() -> Iterator[None]:
    """A task that tried again for itself would find its container's name taken."""
    try:
        yield
    except (ConnectionError, ProcessLookupError):
        raise protocol.Hangup("the task has gone") from None
    except OSError as error:
        raise SdockerError(f"can't hand the container to its task: {error.strerror}", "try again") from None


class Delegate(Connection):
    """Does the task's part of a start, in the keeper's thread. Leaving its `with` block tells the task of any error."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.socket, connection.place)
        self.place = connection.place
        self.cleanup = connection.cleanup
        self.farewell = connection.farewell
        self._held = contextlib.ExitStack()
        # The task's description, directory, stderr and root.
        self._fds: list[int] = []
        self._run: client.ContainerSpec | None = None

    def __enter__(self) -> "Delegate":
        if not isinstance(os.environ, Variables):
            os.environ = Variables(os.environ)  # type: ignore[assignment]  # noqa: B003
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        try:
            # This removes the mounts' sources that were made for a start that has failed.
            self._held.__exit__(type(error) if error else None, error, None)
            if isinstance(error, SdockerError) and self._is_final(error):
                with contextlib.suppress(Declined), self._as_task():
                    report(error)
                    self.socket.send(FAILED)
        finally:
            protocol.close_all(self._fds)
        return isinstance(error, SdockerError | Declined)

    def _is_final(self, error: SdockerError) -> bool:
        """Whether to report it. Otherwise the task starts Python, and tries for itself."""
        if self._run is None or not self._fds or isinstance(error, protocol.Hangup):
            return False
        # The task may find the container with another keeper, and otherwise `exec` has a status of its own for this.
        return not (isinstance(error, NotFound) and self._run.request.reuse == "guest")

    @contextlib.contextmanager
    def _as_task(self) -> Iterator[None]:
        """Gives this thread the task's directory, umask and variables."""
        token = delegation.task.set(self._task)
        own_mask = os.umask(self._mask)
        try:
            os.fchdir(self._fds[1])
            yield
        except SdockerError:
            raise
        except Exception:
            # Whatever has gone wrong, the task meets it again, and reports it.
            raise Declined from None
        finally:
            os.chdir("/")
            os.umask(own_mask)
            delegation.task.reset(token)

    def request(self, is_lasting: bool) -> RunRequest:
        """Reads the command line. `is_lasting` says whether the keeper outlasts steps."""
        self._fds = protocol.receive_fds(self.socket, 4)
        if len(self._fds) < 4 or not os.path.samestat(os.fstat(self._fds[3]), os.stat("/")):
            raise Declined
        syscalls.unshare(syscalls.DIRECTORIES)
        task, self._mask, words = _read_task(self, self._fds[0])
        # They wait until it is clear that the task won't do all this again.
        warnings: list[bytes] = []
        self._task = task._replace(write=warnings.append)
        with self._as_task():
            wanted, self._answer = _wanted(words, task.variables)
            is_misplaced = need_of(wanted.request) != "step" and not is_lasting
            if client.needs_the_task(wanted) or ranks.has_own_order(task.variables) or is_misplaced:
                raise Declined
            sources.check(wanted.request.mounts, wanted.process.creatable)
            wanted = client.with_rank_zero(wanted, task.variables)
            request = with_volumes_located(wanted.request)
            # The limits of a request hold, whichever way it comes.
            schema.check_limits(request)
            self._task = task._replace(write=functools.partial(os.write, self._fds[2]))
            if warnings:
                self._task.write(b"".join(warnings))
        if self._answer == STARTED_WITHOUT_STDIN:
            self._task = self._task._replace(terminal=lambda: observe.NO_TERMINAL)
        self._run = wanted
        self._user = DelegatedUser(request.quiet)
        return request

    def tell(self, progress: protocol.Progress) -> None:
        with self._as_task():
            (tell if progress.is_warning else self._user.progress)(progress.line)

    def inventory(self) -> NoReturn:
        raise Declined

    def usable(self, paths: Sequence[str]) -> Sequence[str]:
        with self._as_task():
            return self._user.usable(paths)

    def image(self, request: RunRequest) -> tuple[Image, list[int]]:
        with self._as_task():
            return self._user.image(request)

    def sources(self, plan: Description, users: int) -> tuple[Sources, list[int]]:
        assert self._run
        self._plan = plan
        with self._as_task():
            client.accept_plan(self._run, plan)
            opened = self._held.enter_context(client.opened_sources(self._run, plan))
            variables = client.variables_for_exec(self._run.command, plan)
            return Sources(sources.described(opened), {**variables}, self._run.process), []

    def started(self, started: Started, fds: Sequence[int] = ()) -> None:
        """Has the task become the shim's client."""
        assert self._run
        request = self._run.request
        self._held.close()
        with self._as_task(), _too_late_to_decline():
            for warning in started.warnings:
                tell(f"warning: {warning}")
            if started.cpus:
                os.sched_setaffinity(self.pid, started.cpus)
            spec = client.shim_spec(self._run, started, self._plan, self._task.variables)
            options = client.shim_options(self._run, self._plan)
            printed = started.id if request.detach and request.reuse != "guest" else ""
            answer = self._answer + f"{options}\0{launcher.PROGRAM}\0{printed}".encode()
            spec_fd = shim_protocol.as_file(spec)
            try:
                socket.send_fds(self.socket, [answer], [spec_fd, *fds], socket.MSG_NOSIGNAL)
            finally:
                os.close(spec_fd)
        # A reader of the task's stderr must not wait for our copy.
        protocol.close_all(self._fds)
