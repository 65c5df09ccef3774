"""Starts a container whose first process is the shim's supervisor, and talks to that."""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Sequence

from ..common.errors import SdockerError
from ..plan.model import INSIDE
from ..wire import shim_protocol
from ..wire.values import Mount
from .state import StateDirectory

SHIM_SECONDS = 60


def lost() -> SdockerError:
    return SdockerError("the container ended before its command could start", "try again; if it lasts, tell the admins")


def start(state: StateDirectory, start_container: Callable[[list[str], list[Mount]], None]) -> socket.socket:
    """Returns the connection to the supervisor. The container ends once that is closed and its task is done.

    `start_container` is given the entrypoint and the mounts that it needs.
    """
    call = secrets.token_hex(8)
    path = f"{state.calls}/{call}"
    # An image can get a volume mounted over these, but it can't have a file by a name that is new.
    program = f"{INSIDE}/sdocker-{call}"
    mounts = [Mount("bind", target, state.shim(), read_only=True) for target in (program, f"{INSIDE}/shim")]
    # The shim gets the whole directory, so that it can remove the socket if this process is killed.
    mounts.append(Mount("bind", f"{INSIDE}/calls", state.calls))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(path)
            listener.listen(1)
            start_container([program, "supervise", f"{INSIDE}/calls/{call}"], mounts)
            listener.settimeout(SHIM_SECONDS)
            control, _ = listener.accept()
        except TimeoutError:
            raise lost() from None
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
    control.settimeout(SHIM_SECONDS)
    return control


def hold_task(control: socket.socket, hard_limits: Sequence[int]) -> int:
    """Has the supervisor fork a monitor, which waits for a command. Returns the descriptor of its socket."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, contextlib.suppress(OSError):
        with theirs:
            socket.send_fds(control, [shim_protocol.task(hard_limits)], [theirs.fileno()])
        ours.settimeout(SHIM_SECONDS)
        if ours.recv(shim_protocol.WORD.size) == shim_protocol.WORD.pack(shim_protocol.HELD, 0):
            ours.setblocking(True)
            return ours.detach()
    raise lost()
