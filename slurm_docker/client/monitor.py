"""What the client settles with the monitor in the container, before the shim takes over the conversation."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Mapping

from ..common.errors import SdockerError
from ..wire import shim_protocol
from ..wire.values import Account

VARIABLES_SECONDS = 10


def _content(fd: int) -> bytes:
    """The file's position is shared with the other clients, so it is not used."""
    return os.pread(fd, os.fstat(fd).st_size, 0)


class Monitor:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def _say(self, kind: int, value: int = 0, fd: int | None = None, answered: bool = False) -> tuple[int, list[int]]:
        connection = socket.socket(fileno=self.fd)
        try:
            socket.send_fds(
                connection, [shim_protocol.WORD.pack(kind, value)], [] if fd is None else [fd], socket.MSG_NOSIGNAL
            )
            word, fds, _, _ = (
                socket.recv_fds(connection, shim_protocol.WORD.size, 1) if answered else (b"", [], 0, None)
            )
            if answered and (not word or shim_protocol.WORD.unpack(word)[0] != kind):
                raise ConnectionError
        except OSError:
            raise SdockerError("the container ended before its command could start", "try again") from None
        finally:
            connection.detach()
        return shim_protocol.WORD.unpack(word)[1] if answered else 0, fds

    def leave_variables(self, env: Mapping[str, str]) -> None:
        """For `exec`, in the container's own memory, so that no part that runs as root ever has them."""
        with open(self._say(shim_protocol.VARIABLES, answered=True)[1][0], "wb") as file:
            os.pwrite(file.fileno(), shim_protocol.variables(env), 0)

    def variables(self) -> dict[str, str]:
        deadline = time.monotonic() + VARIABLES_SECONDS
        with open(self._say(shim_protocol.VARIABLES, answered=True)[1][0], "rb") as file:
            while (env := shim_protocol.parse_variables(_content(file.fileno()))) is None:
                if time.monotonic() > deadline:
                    raise SdockerError("the container's own command has not started", "try again")
                time.sleep(0.01)
        return env

    def publish(self, listener: socket.socket, port: int) -> None:
        with listener:
            self._say(shim_protocol.PORT, port, listener.fileno())

    def limit_memory(self, size: int) -> None:
        self._say(shim_protocol.MEMORY, -(-size >> 20))

    def become(self, account: Account | None, has_range: bool) -> None:
        """A container of release 0.1 has no account, and only root."""
        if number := self._say(shim_protocol.ROOT, answered=True)[0]:
            closed = number in (errno.EPERM, errno.EACCES, errno.ENOSPC, errno.EINVAL)
            raise SdockerError(
                f"can't make the user namespace that root inside needs: {os.strerror(number)}",
                "this node allows users none; run as yourself with --writable" if closed else "try again",
            )
        if account and has_range:
            # If the container has ended, the next message shows that.
            with contextlib.suppress(BrokenPipeError):
                os.write(self.fd, shim_protocol.with_ids(shim_protocol.BECOME, account.uid, account.gid))
