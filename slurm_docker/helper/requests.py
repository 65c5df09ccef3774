"""One connection, in a fork of its own: reads each request, checks the caller, and answers."""

import logging
import os
import socket
import time

from ..common.errors import SdockerError
from ..wire import protocol, site
from . import audit, callers, gpus, images, keepers, namespaces
from .callers import Caller
from .policy import Policy

MAX_REQUEST = 32 * 1024
log = logging.getLogger(__name__)


def refuse(client: socket.socket, error: Exception) -> None:
    if not isinstance(error, SdockerError):
        error = SdockerError(f"sdockerd failed: {error}", "tell the admins; its log has more")
    try:
        protocol.send(client, protocol.Failure.of(error))
    except protocol.Hangup:
        return


def _answer(client: socket.socket, caller: Caller, frame: protocol.Frame, policy: Policy) -> None:
    if frame.holds(site.AppendAudit):
        audit.append(caller, frame.request(site.AppendAudit), policy.last_valid)
        protocol.send(client, protocol.Done())
        return
    config = policy.current()
    if frame.holds(site.StartKeeper):
        keepers.start(client, caller, config)
    elif frame.holds(site.MakeNamespace):
        namespace, maps = namespaces.make(caller, caller.account(), config)
        protocol.send(client, protocol.Done(maps), [namespace])
    elif frame.holds(site.CheckPolicy):
        protocol.send(client, protocol.Done())
    elif frame.holds(site.PublishInventory):
        gpus.publish(config)
        protocol.send(client, protocol.Done())
    elif frame.holds(site.FindNodeImages):
        images.find(client, caller.uid, frame.request(site.FindNodeImages).name, config)
    elif frame.holds(site.UpdateNodeStore):
        images.update_store(frame.request(site.UpdateNodeStore).name, config)
        protocol.send(client, protocol.Done())
    elif frame.holds(site.SavePrivateImage):
        protocol.send_upload(client, images.save_private(caller.uid, frame.request(site.SavePrivateImage).name, config))
    elif frame.holds(site.RemovePrivateImage):
        images.remove_private(caller.uid, frame.request(site.RemovePrivateImage).name, config)
        protocol.send(client, protocol.Done())
    else:
        raise SdockerError(f"sdockerd knows no request {frame.kind[:40]!r}", "after an upgrade, restart sdockerd")


def _await_turn(parent: int) -> None:
    """Has a further request counted against its user's rate. If sdockerd has been stopped, we end too."""
    try:
        os.write(parent, b"?")
        time.sleep(float(os.read(parent, 64)))
    except (ConnectionError, ValueError):
        os._exit(0)


def _next_request(client: socket.socket) -> protocol.Frame:
    frame = protocol.receive(client, MAX_REQUEST, site.REQUEST_SECONDS)
    # The job may be suspended, and a client that reads nothing costs only its own user.
    client.settimeout(None)
    return frame


def serve(client: socket.socket, policy: Policy, delay: float, parent: int) -> None:
    try:
        pidfd = callers.open_peer(client)
        if delay:
            time.sleep(delay)
        frame = _next_request(client)
        while True:
            policy.refresh()
            caller = Caller(callers.credentials(client), pidfd)
            _answer(client, caller, frame, policy)
            if not any(map(frame.holds, site.RECURRING)):
                return
            if caller.user_namespace is not None:
                os.close(caller.user_namespace)
            frame = _next_request(client)
            # A keeper's user can read its memory, and ours may now have Docker's list of other users' images.
            if not any(map(frame.holds, site.RECURRING)):
                raise SdockerError(f"the request {frame.kind[:40]!r} needs a connection of its own")
            _await_turn(parent)
    except (protocol.Hangup, ProcessLookupError):
        refuse(client, SdockerError("the process that asked sdockerd has ended"))
    except SdockerError as error:
        refuse(client, error)
    except Exception as error:
        log.exception("a request failed")
        refuse(client, error)
