"""Starts a container whose first process is the shim, and talks to that. Both modes launch through here."""

import contextlib
import os
import secrets
import select
import socket
import struct
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import SdockerError
from ..plan.model import INSIDE, Plan
from ..wire import shim_protocol
from ..wire.values import Identity, Mount
from .statedir import StateDirectory

SHIM_SECONDS = 60
CREDENTIALS = struct.Struct("=iII")
# Starts a container with this entrypoint and these mounts, and returns the call of its shim to this socket.
Starter = Callable[[list[str], list[Mount], socket.socket], socket.socket]


def new_id() -> str:
    return secrets.token_hex(32)


def lost() -> SdockerError:
    return SdockerError("the container ended before its command could start", "try again; if it lasts, tell the admins")


def peer(connection: socket.socket) -> tuple[int, int, int]:
    """The pid, uid and gid of whoever connected."""
    return CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))


def accept(listener: socket.socket, pidfd: int | None = None) -> socket.socket:
    """Waits for the shim's call, or for the end of the process that should make it."""
    poller = select.poll()
    for fd in (listener.fileno(), pidfd):
        if fd is not None:
            poller.register(fd, select.POLLIN)
    if listener.fileno() not in dict(poller.poll(SHIM_SECONDS * 1000)):
        raise lost()
    control, _ = listener.accept()
    control.settimeout(SHIM_SECONDS)
    return control


@contextlib.contextmanager
def _listening(path: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(path)
            os.chmod(path, 0o600)
            listener.listen(1)
            yield listener
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def start(state: StateDirectory, starter: Starter) -> socket.socket:
    """Returns the connection to the shim. The container ends once that is closed and its tasks are done."""
    call = secrets.token_hex(8)
    outside, inside = f"{state.calls}/{call}", f"{INSIDE}/calls/{call}"
    # In direct mode an image can get a volume mounted over these, but it can't have a file by a name that is new.
    program = f"{INSIDE}/sdocker-{call}"
    own = [
        *(Mount("bind", target, state.shim(), read_only=True) for target in (program, f"{INSIDE}/shim")),
        # A user's own shim gets the directory, so that it can remove the socket if the user is killed.
        Mount("bind", f"{INSIDE}/calls", state.calls) if os.geteuid() else Mount("bind", inside, outside),
    ]
    with _listening(outside) as listener:
        return starter([program, "supervise", inside], own, listener)


def _command(control: socket.socket, message: bytes, fd: int, what: str) -> None:
    try:
        socket.send_fds(control, [message], [fd])
        _, number = shim_protocol.WORD.unpack(control.recv(shim_protocol.WORD.size))
    except (OSError, struct.error):
        raise lost() from None
    if number:
        raise SdockerError(f"the container can't {what}: {os.strerror(number)}", "tell the admins")


def give_identity(control: socket.socket, user: Identity) -> None:
    with open(shim_protocol.as_file(shim_protocol.groups(user.groups)), "rb") as groups:
        message = shim_protocol.with_ids(shim_protocol.IDENTITY, user.uid, user.gid)
        _command(control, message, groups.fileno(), "take your identity")


def give_user_namespace(control: socket.socket, plan: Plan, namespace: int) -> None:
    """Once it has its mounts, since root inside gets a copy of them."""
    flags = shim_protocol.HAS_RANGE * plan.has_range | shim_protocol.OWN_MOUNTS
    flags |= shim_protocol.OWN_HOSTNAME * bool(plan.hostname)
    _command(control, shim_protocol.WORD.pack(shim_protocol.USERS, flags), namespace, "enter its user namespace")


def watch(control: socket.socket, server: int) -> None:
    socket.send_fds(control, [shim_protocol.WORD.pack(shim_protocol.WATCH, 0)], [server])


def give_exec_socket(control: socket.socket, path: str) -> None:
    """Gives the shim a socket at which any later sdockerd can ask for a task."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        os.chmod(path, 0o600)
        listener.listen(socket.SOMAXCONN)
        socket.send_fds(control, [shim_protocol.WORD.pack(shim_protocol.EXEC_SOCKET, 0)], [listener.fileno()])


def linger(control: socket.socket, stays: bool) -> None:
    control.send(shim_protocol.WORD.pack(shim_protocol.LINGER, stays))


def connect(path: str) -> socket.socket:
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    control.settimeout(SHIM_SECONDS)
    if control.connect_ex(path):
        control.close()
        raise lost()
    return control


def hold_task(
    control: socket.socket, hard_limits: Sequence[int], role: int = shim_protocol.MAIN
) -> tuple[socket.socket, int]:
    """Has the shim fork a monitor, which waits for a command. Returns its socket and its pid."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with theirs:
            socket.send_fds(control, [shim_protocol.task(hard_limits, role)], [theirs.fileno()])
        ours.settimeout(SHIM_SECONDS)
        word, stamps, _, _ = ours.recvmsg(shim_protocol.WORD.size, socket.CMSG_SPACE(CREDENTIALS.size))
        if word != shim_protocol.WORD.pack(shim_protocol.HELD, 0):
            raise ConnectionError
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
        ours.setblocking(True)
    except OSError:
        ours.close()
        raise lost() from None
    return ours, CREDENTIALS.unpack(stamps[0][2])[0]
