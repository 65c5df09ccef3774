"""sdockerd: listens, and gives each client a thread. It can be restarted under running jobs."""

import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time

import click

from .. import __version__
from ..common.errors import SdockerError, report
from ..containers import records, supervisor
from ..rootfs import ranges
from ..runtime import sandbox
from ..wire import protocol
from ..wire.config import Config
from . import session
from .admission import Admission
from .connection import refuse
from .context import Node
from .housekeeping import Housekeeping
from .policy import Policy

log = logging.getLogger(__name__)


def _listen() -> socket.socket:
    directory = os.path.dirname(protocol.SOCKET)
    os.makedirs(directory, 0o755, exist_ok=True)
    try:
        # The descriptor stays open for life. The directory is closed to users, who could hold the lock too.
        fcntl.flock(os.open(records.STATE, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SdockerError("another sdockerd is running", "systemctl status sdockerd") from None
    with contextlib.suppress(FileNotFoundError):
        os.unlink(protocol.SOCKET)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(protocol.SOCKET)
    os.chmod(protocol.SOCKET, 0o666)
    listener.listen(socket.SOMAXCONN)
    return listener


def _turn_away(connection: socket.socket, error: SdockerError) -> None:
    """Closing also closes the descriptors that the client queued, and one of those may linger. A signal ends that."""
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    with connection:
        connection.setblocking(False)
        refuse(connection, error)
    signal.setitimer(signal.ITIMER_REAL, 0)


def _stop(*_: object) -> None:
    """Running tasks don't need the daemon, and the next one reaps what was starting."""
    with contextlib.suppress(OSError):
        os.unlink(protocol.SOCKET)
    os._exit(0)


def _admit(connection: socket.socket, node: Node, config: Config, admission: Admission) -> None:
    def converse() -> None:
        try:
            session.serve(node, config, connection)
        finally:
            admission.leave(uid)

    # Or each id of a user's range would have limits of its own.
    uid = ranges.owner(sandbox.peer(connection)[1], config.ranges)
    admission.enter(uid, config.limits)
    try:
        threading.Thread(target=converse, daemon=True).start()
    except RuntimeError:
        admission.leave(uid)
        raise SdockerError("sdockerd can't start another thread", "try again, and tell the admins") from None


def _serve() -> None:
    if os.geteuid() != 0:
        raise SdockerError("sdockerd must run as root", "systemctl start sdockerd")
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    policy, node, admission = Policy(), Node(), Admission()
    os.makedirs(records.DIRECTORY, 0o700, exist_ok=True)
    listener = _listen()
    os.makedirs(records.REMOVED, 0o700, exist_ok=True)
    supervisor.prepare_directory()
    node.state.tidy(calls_seconds=0)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    signal.signal(signal.SIGALRM, lambda *_: None)
    Housekeeping(policy, node).start()
    log.info("sdockerd %s listens at %s", __version__, protocol.SOCKET)
    while True:
        try:
            connection, _ = listener.accept()
        except OSError as error:
            log.error("can't accept a connection: %s", error)
            time.sleep(0.1)
            continue
        try:
            _admit(connection, node, policy.for_request(), admission)
        except SdockerError as error:
            _turn_away(connection, error)


@click.command()
@click.version_option(__version__, prog_name="sdockerd")
def main() -> None:
    """Start containers for the Slurm jobs on this node. Its policy is /etc/sdocker/config.toml."""
    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    try:
        _serve()
    except SdockerError as error:
        report(error)
        sys.exit(1)
