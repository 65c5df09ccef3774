"""One client's request: read it, check the caller, and call its handler."""

import contextlib
import logging
import socket

from ..common.errors import SdockerError
from ..privileged.process import Process
from ..runtime import sandbox
from ..wire import protocol
from ..wire.config import Config
from ..wire.run import RunRequest
from . import callers, delegation, run
from .connection import Connection, refuse
from .context import Context, Node
from .handlers import HANDLERS

REQUEST_SECONDS = 10
SO_PEERPIDFD = 77
log = logging.getLogger(__name__)


def _peer_process(client: socket.socket, pid: int) -> Process:
    try:
        return Process(pid, client.getsockopt(socket.SOL_SOCKET, SO_PEERPIDFD))
    except OSError:
        # Before Linux 6.5. A reused pid is caught when its ids are compared with the socket's.
        return Process(pid)


def _dispatch(context: Context, frame: protocol.Frame) -> None:
    if frame.holds(RunRequest):
        run.run(context, frame.request(RunRequest))
        return
    kind = next(filter(frame.holds, HANDLERS), None)
    if kind is None:
        raise SdockerError(f"sdockerd knows no request {frame.kind[:40]!r}", "after an upgrade, restart sdockerd")
    context.connection.send(protocol.Done(HANDLERS[kind](context, frame.request(kind))))


def _first_request(
    node: Node, config: Config, client: socket.socket, cleanup: contextlib.ExitStack
) -> tuple[Context, protocol.Frame]:
    pid, uid, gid = sandbox.peer(client)
    process = cleanup.enter_context(contextlib.closing(_peer_process(client, pid)))
    frame = protocol.receive(client, protocol.MAX_REQUEST, REQUEST_SECONDS)
    client.settimeout(None)
    return Context(node, config, Connection(client, process.pidfd), callers.verify(process, uid, gid), cleanup), frame


def serve(node: Node, config: Config, client: socket.socket) -> None:
    """A refusal goes out before the cleaning up, which can take a while."""
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as connections:
        connections.enter_context(client)
        try:
            context, frame = _first_request(node, config, client, cleanup)
            if frame.holds(protocol.Delegate):
                # The task stays the caller. The helper is trusted no more than it.
                helper = delegation.hand_over(context, frame.request(protocol.Delegate))
                connections.close()
                client = context.connection.socket = connections.enter_context(helper)
                frame = protocol.receive(client, protocol.MAX_REQUEST)
            with context.store.held:
                _dispatch(context, frame)
        except (protocol.Hangup, ProcessLookupError):
            refuse(client, sandbox.lost())
        except SdockerError as error:
            refuse(client, error)
        except Exception as error:
            log.exception("a request failed")
            refuse(client, SdockerError(f"sdockerd failed: {error}", "tell the admins; its log has more"))
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)
