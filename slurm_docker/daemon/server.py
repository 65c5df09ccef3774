"""sdockerd: listens, gives each client a thread, reaps and evicts. It can be restarted under running jobs."""

import contextlib
import fcntl
import itertools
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
from ..containers import extern, reaper, records
from ..containers.pool import Pool
from ..images.cache import ImageCache
from ..privileged import mounts
from ..runtime import sandbox
from ..runtime.api import Engine, refresh_facts
from ..runtime.statedir import StateDirectory
from ..wire import protocol
from ..wire.config import Config
from .admission import Admission
from .connection import refuse
from .policy import Policy
from .session import Node, Session

REAP_SECONDS = 2
EVICT_SECONDS = 60
log = logging.getLogger(__name__)


def _reap_forever(policy: Policy, node: Node) -> None:
    state, pool = node.state, node.pool
    last_trouble, thorough = "", True
    for turn in itertools.count():
        try:
            # After trouble with Docker, look for strays as soon as it is back.
            thorough = thorough or turn % 30 == 0
            mounts.keep_one_ready()
            if thorough:
                state.tidy()
                reaper.reap_job_files()
            extern.reap()
            config = reaper.impatient(policy.for_reaping())
            reaper.reap_records(config, pool.in_use)
            if thorough:
                refresh_facts(config.docker)
                reaper.reap_strays(config, pool.in_use)
            last_trouble, thorough = "", False
        except Exception as error:
            if str(error) != last_trouble:
                log.warning("can't reap yet: %s", error)
            last_trouble, thorough = str(error), True
        time.sleep(REAP_SECONDS)


def _evict_forever(policy: Policy, cache: ImageCache) -> None:
    """Apart from the reaping, so that a stuck container doesn't let the disk fill."""
    last_trouble = ""
    while True:
        pause = REAP_SECONDS
        try:
            if config := policy.for_evicting():
                cache.make_room(Engine(config.docker), config)
                last_trouble, pause = "", EVICT_SECONDS
        except Exception as error:
            if str(error) != last_trouble:
                log.warning("can't evict yet: %s", error)
            last_trouble = str(error)
        time.sleep(pause)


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


def _serve() -> None:
    if os.geteuid() != 0:
        raise SdockerError("sdockerd must run as root", "systemctl start sdockerd")
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    policy, state, admission = Policy(), StateDirectory(records.STATE), Admission()
    os.makedirs(records.DIRECTORY, 0o700, exist_ok=True)
    node, listener = Node(state, Pool(state), ImageCache(f"{records.STATE}/images")), _listen()
    for directory in (records.DOORS, records.ENDED):
        os.makedirs(directory, 0o700, exist_ok=True)
    state.tidy(calls_seconds=0)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    signal.signal(signal.SIGALRM, lambda *_: None)
    threading.Thread(target=_reap_forever, args=(policy, node), daemon=True).start()
    threading.Thread(target=_evict_forever, args=(policy, node.cache), daemon=True).start()
    log.info("sdockerd %s listens at %s", __version__, protocol.SOCKET)

    def converse(connection: socket.socket, config: Config, uid: int) -> None:
        try:
            Session(connection, config, node).serve()
        finally:
            admission.leave(uid)

    while True:
        try:
            connection, _ = listener.accept()
        except OSError as error:
            log.error("can't accept a connection: %s", error)
            time.sleep(0.1)
            continue
        uid = sandbox.peer(connection)[1]
        try:
            config = policy.for_request()
            admission.enter(uid, config.limits)
            try:
                threading.Thread(target=converse, args=(connection, config, uid), daemon=True).start()
            except RuntimeError:
                admission.leave(uid)
                raise SdockerError("sdockerd can't start another thread", "try again, and tell the admins") from None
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
