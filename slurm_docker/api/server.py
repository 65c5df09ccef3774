"""The API's process. The job's keeper starts it, and it gives each connection a thread."""

import os
import signal
import socket
import threading
import time
from typing import NoReturn

from ..common.errors import SdockerError
from ..keeper.connection import Connection as Caller
from ..slurm import cgroups
from . import archives, builds, containers, creation, execs, images, networks, output, stdio, system, volumes
from .connection import Connection
from .http import Answer, Forbidden, Request, Response, Routes, Unserved

ROUTES: list[Routes] = [
    system.route,
    containers.route,
    execs.route,
    output.route,
    archives.route,
    images.route,
    builds.route,
    volumes.route,
    networks.route,
]
# A client may keep a few open for each of its sandboxes.
MAX_CONNECTIONS = 4096
OF_SWARM = ("/swarm", "/nodes", "/services", "/tasks", "/secrets", "/configs")
FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def answer(request: Request) -> Answer:
    for routes in ROUTES:
        if handler := routes.find(request):
            return handler()
    refusal = Response.of(Unserved(f"{request.method} {request.path[:200]}"))
    # By this status clients know a node that is in no swarm, and go on.
    return Response(503, refusal.body) if request.path.startswith(OF_SWARM) else refusal


def _is_allowed(peer: socket.socket, place: cgroups.Place) -> bool:
    """A process of the user's that is not in the job must not get its GPUs."""
    caller = Caller(peer, place)
    try:
        return caller.uid == os.getuid() and caller.place.job == place.job
    except (SdockerError, OSError):
        return False


def _attend(peer: socket.socket, place: cgroups.Place, places: threading.Semaphore) -> None:
    def refuse(_: Request) -> NoReturn:
        raise Forbidden(f"this socket serves only its user's processes in job {place.job}", "use srun --overlap")

    try:
        with peer:
            Connection(peer, answer if _is_allowed(peer, place) else refuse).serve()
            stdio.hang_up(peer)
    finally:
        places.release()


def _end_with_keeper() -> NoReturn:
    """Ends this process when the keeper, which holds the other end of stdin, has ended."""
    os.read(0, 1)
    os._exit(0)


def _outlast_signals() -> None:
    """Slurm signals all of a step's processes. A handler is not passed on to children, as a mask would be."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, *FAULTS}:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def serve(listening: int, read: creation.Reader) -> NoReturn:
    ROUTES.insert(0, creation.routes(read))
    os.set_inheritable(listening, False)
    listener = socket.socket(fileno=listening)
    _outlast_signals()
    threading.Thread(target=_end_with_keeper, daemon=True).start()
    place = cgroups.own_place()
    assert place
    # A connection beyond the limit waits for its turn.
    places = threading.Semaphore(MAX_CONNECTIONS)
    while True:
        places.acquire()
        try:
            threading.Thread(target=_attend, args=(listener.accept()[0], place, places), daemon=True).start()
        except (OSError, RuntimeError):
            places.release()
            time.sleep(0.1)
