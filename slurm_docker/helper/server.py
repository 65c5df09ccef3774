"""Listens, admits, and forks for each connection. It has one thread, and never waits for a user."""

import collections
import contextlib
import fcntl
import gc
import logging
import os
import pwd
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Hashable

import click

from .. import __version__
from ..common import syscalls
from ..common.errors import SdockerError, report
from ..slurm import extern
from ..wire import protocol
from ..wire.config import Limits
from . import callers, directories, keepers, ranges, requests, users
from .policy import Policy
from .sweeping import Schedule

SWEEP_SECONDS = 2
SWEEPER = "sweeper"
log = logging.getLogger(__name__)


class Rates:
    """Spreads out one user's requests, so that their flood does not slow everybody's jobs."""

    def __init__(self) -> None:
        self._credit: dict[Hashable, tuple[float, float]] = {}

    def delay(self, user: Hashable, limits: Limits, now: float) -> float:
        """Counts a request, and returns how long it has to wait. A node's ranks all start at once."""
        burst = 2 * limits.connections_per_user
        credit, then = self._credit.get(user, (burst, now))
        credit = min(burst, credit + (now - then) * limits.requests_per_second) - 1
        self._credit[user] = credit, now
        return max(0.0, -credit / limits.requests_per_second)


def _close(connection: socket.socket) -> None:
    """Closing also closes the descriptors that the client queued, and one of those may linger. A signal ends that."""
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    connection.close()
    signal.setitimer(signal.ITIMER_REAL, 0)


class Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._policy = Policy()
        self._rates = Rates()
        self._schedule = Schedule()
        self._poller = select.poll()
        self._poller.register(listener, select.POLLIN)
        # Each fork holds a socket open until it ends, or becomes a keeper. These are our ends, and whom they serve.
        self._forks: dict[int, Hashable] = {}
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def _fork(self, user: Hashable, work: Callable[[int], None], *kept: int) -> None:
        ours, theirs = (end.detach() for end in socket.socketpair())
        self._forks[ours] = user
        self._counts[user] += 1
        self._poller.register(ours, select.POLLIN)
        try:
            if os.fork() == 0:
                with users.until_exit():
                    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM, signal.SIGCHLD):
                        signal.signal(number, signal.SIG_DFL)
                    syscalls.close_all_but([theirs, *kept])
                    work(theirs)
        finally:
            os.close(theirs)

    def _hear(self, fork: int) -> None:
        """A fork has ended, or asks how long a further request on its connection has to wait."""
        with contextlib.suppress(ConnectionError):
            if os.read(fork, 1):
                delay = self._rates.delay(self._forks[fork], self._policy.last_valid.limits, time.monotonic())
                os.write(fork, repr(delay).encode())
                return
        self._poller.unregister(fork)
        self._counts[self._forks.pop(fork)] -= 1
        os.close(fork)

    def _admit(self, connection: socket.socket) -> None:
        self._policy.refresh()
        config = self._policy.last_valid
        # Otherwise each id of a user's range would have limits of its own.
        user = ranges.holder(callers.credentials(connection).uid, config.ranges)
        if self._counts[user] >= config.limits.connections_per_user:
            message = f"you have {self._counts[user]} requests open on this node, the site's limit"
            raise SdockerError(message, "wait for some to end")
        delay = self._rates.delay(user, config.limits, time.monotonic())
        self._fork(user, lambda parent: requests.serve(connection, self._policy, delay, parent), connection.fileno())

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        try:
            self._admit(connection)
        except (SdockerError, OSError) as error:
            connection.setblocking(False)
            requests.refuse(connection, error)
        finally:
            _close(connection)

    def _sweep(self) -> None:
        self._policy.refresh()
        if not self._counts[SWEEPER] and (work := self._schedule.due(self._policy)):
            self._fork(SWEEPER, lambda _: work())

    def run(self) -> None:
        next_sweep = 0.0
        while True:
            try:
                if time.monotonic() >= next_sweep:
                    next_sweep = time.monotonic() + SWEEP_SECONDS
                    self._sweep()
                for fd, _ in self._poller.poll(SWEEP_SECONDS * 1000):
                    if fd in self._forks:
                        self._hear(fd)
                    else:
                        self._accept()
            except OSError as error:
                log.error("can't serve just now: %s", error)
                time.sleep(0.1)


def _listen() -> socket.socket:
    directories.prepare()
    try:
        # The descriptor stays open for life. The directory is closed to users, who could hold the lock too.
        fcntl.flock(os.open(directories.PRIVATE, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SdockerError("another sdockerd is running", "systemctl status sdockerd") from None
    with contextlib.suppress(FileNotFoundError):
        os.unlink(protocol.SOCKET)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(protocol.SOCKET)
    os.chmod(protocol.SOCKET, 0o666)
    listener.listen(socket.SOMAXCONN)
    return listener


def _stop(*_: object) -> None:
    with contextlib.suppress(OSError):
        os.unlink(protocol.SOCKET)
    os._exit(0)


def _serve() -> None:
    if os.geteuid() != 0:
        raise SdockerError("sdockerd must run as root", "systemctl start sdockerd")
    os.umask(0o022)
    os.chdir("/")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    server = Server(_listen())
    signal.signal(signal.SIGTERM, _stop)
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    extern.learn_release()
    keepers.preload()
    # This loads the name service's libraries, once for all forks.
    pwd.getpwuid(0)
    # Otherwise a fork's collector would write to, and so copy, every page that it shares with us.
    gc.freeze()
    log.info("sdockerd %s listens at %s", __version__, protocol.SOCKET)
    server.run()


@click.command()
@click.version_option(__version__, prog_name="sdockerd")
def main() -> None:
    """Help the containers of the Slurm jobs on this node. Its policy is /etc/sdocker/config.toml."""
    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    try:
        _serve()
    except SdockerError as error:
        report(error)
        sys.exit(1)
