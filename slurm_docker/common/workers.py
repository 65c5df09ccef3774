"""Calls a function in a process of its own, for work that changes its process, which a threaded server must not do.

Starting Python takes longer than most of that work. So each module of such functions gets one lasting process with
no threads, which has imported it and forks a worker for each call. It ends with the caller's process.
"""

import atexit
import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from . import errors, programs, streams
from .errors import SdockerError

MAIN = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"
MAX_FDS = 8
Work = Callable[..., Iterable[bytes]]


class _Forker:
    def __init__(self, module: str) -> None:
        self.requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        argv = [sys.executable, "-I", "-S", "-Xutf8", "-c", MAIN, module, *filter(None, sys.path)]
        with theirs:
            self.process = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
        atexit.register(self.end)

    def end(self) -> None:
        self.requests.close()
        self.process.wait()


_lock = threading.Lock()
_forkers: dict[str, _Forker] = {}


def _fork(module: str, fds: Sequence[int]) -> None:
    with _lock:
        if module not in _forkers or _forkers[module].process.poll() is not None:
            _forkers[module] = _Forker(module)
        socket.send_fds(_forkers[module].requests, [b" "], fds)


def _lost() -> SdockerError:
    return SdockerError("a worker of sdocker's was killed", "check the job's memory, and try again")


def _start(work: Work, arguments: Sequence[Any], channel: socket.socket) -> int:
    """Returns the worker's pidfd."""
    with contextlib.suppress(ConnectionError):
        channel.sendall(line([work.__name__, arguments]))
        for pidfd in socket.recv_fds(channel, 1, 1)[1]:
            os.set_inheritable(pidfd, False)
            return pidfd
    raise _lost()


def _end(pidfd: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, signal.SIGTERM)


def _whole_or_fatal(given: Iterable[bytes], pidfd: int) -> Iterator[bytes]:
    """A worker must not take input that broke off for all of it. This closes the pidfd."""
    try:
        yield from given
    except Exception:
        _end(pidfd)
        raise
    finally:
        os.close(pidfd)


def output(
    work: Work, *arguments: Any, given: Iterable[bytes] = (), fds: Sequence[int] = ()
) -> Generator[bytes, None, None]:
    """Yields what `work` yields, and raises its errors. Closing the generator ends the worker.

    `work` gets the descriptors and then the arguments, which travel as JSON. `given` is its stdin.
    """
    failures: list[BaseException] = []
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as theirs:
            pairs = [socket.socketpair() for _ in range(3)]
            channel, stdin, stdout = (stack.enter_context(ours) for ours, _ in pairs)
            _fork(work.__module__, [*(theirs.enter_context(end).fileno() for _, end in pairs), *fds])
        pidfd = _start(work, arguments, channel)
        stack.callback(os.close, pidfd)
        pipe = open(stdin.detach(), "wb")  # noqa: SIM115
        given = _whole_or_fatal(given, os.dup(pidfd))
        feeder = threading.Thread(target=programs.feed, args=(pipe, given, failures), daemon=True)
        feeder.start()
        try:
            while chunk := stdout.recv(streams.CHUNK):
                yield chunk
        except BaseException:
            _end(pidfd)
            raise
        feeder.join()
        with channel.makefile("rb") as answer:
            outcome = answer.readline()
    if failures:
        raise failures[0]
    if not outcome:
        raise _lost()
    if failure := json.loads(outcome):
        kind, message, hint = failure
        raise getattr(errors, kind)(message, hint)


def result(work: Work, *arguments: Any, given: Iterable[bytes] = (), fds: Sequence[int] = ()) -> Any:
    """Returns the one value that `work` yields as JSON, or None if it yields nothing."""
    return json.loads(b"".join(output(work, *arguments, given=given, fds=fds)) or "null")


def line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _work(module: ModuleType, channel: socket.socket, stdin: int, stdout: int, *fds: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, fd in enumerate((stdin, stdout)):
        os.dup2(fd, number)
        os.close(fd)
    # The old one takes its descriptor for a file in which it can seek.
    sys.stdout = open(1, "w")  # noqa: SIM115
    name, arguments = json.loads(channel.makefile("rb").readline())
    pidfd = os.pidfd_open(os.getpid())
    socket.send_fds(channel, [b" "], [pidfd])
    os.close(pidfd)
    try:
        for chunk in getattr(module, name)(*fds, *arguments):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    except Exception as error:
        known = error if isinstance(error, SdockerError) else SdockerError(f"{name} failed: {error!r}")
        kind = next(each for each in type(known).__mro__ if each.__module__ == errors.__name__)
        channel.sendall(line([kind.__name__, known.message, known.hint]))
    else:
        channel.sendall(line(None))


def serve(name: str) -> None:
    """This is the main function of the process that forks the workers. Its stdin brings their descriptors."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    module = importlib.import_module(name)
    requests = socket.socket(fileno=0)
    while fds := socket.recv_fds(requests, 1, MAX_FDS)[1]:
        if os.fork() == 0:
            try:
                _work(module, socket.socket(fileno=fds[0]), *fds[1:])
            finally:
                os._exit(0)
        for fd in fds:
            os.close(fd)
    os._exit(0)
