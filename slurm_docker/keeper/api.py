"""The keeper's part in Docker's API: its socket, and the child that serves it. That child's code is in api/."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
import traceback

from ..common import files
from ..wire import addresses
from ..wire import operations as op
from .context import Context

MAX_SOCKET_PATH = 100


class Server:
    """Its process starts with the first connection, and again with the next if it has died."""

    def __init__(self, request: op.StartApi, directory: str) -> None:
        name = f"api-{os.urandom(4).hex()}.sock"
        if len(os.fsencode(f"{directory}/{name}")) > MAX_SOCKET_PATH:
            directory = files.private_directory(addresses.own_directory())
        self.address = f"{directory}/{name}"
        self._request = request
        self._process: subprocess.Popen[bytes] | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        os.chmod(self.address, 0o600)
        self._listener.listen(socket.SOMAXCONN)
        self._waiting = select.poll()
        self._waiting.register(self._listener, select.POLLIN)
        threading.Thread(target=self._supervise, daemon=True).start()

    def _run(self) -> bool:
        """Returns whether the process was killed, as it may be when the job is short of memory."""
        fd = self._listener.fileno()
        with _lock:
            if self not in _servers.values():
                return False
            argv = [*self._request.argv, str(fd)]
            self._process = process = subprocess.Popen(
                argv, env=self._request.env, stdin=subprocess.PIPE, pass_fds=[fd]
            )
        # The keeper may have been bound to the CPUs of the task that started it.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(process.pid, range(os.cpu_count() or 1))
        return process.wait() == -signal.SIGKILL

    def _supervise(self) -> None:
        while self._waiting.poll():
            try:
                if self._run():
                    continue
            except OSError:
                traceback.print_exc()
            # If it can't start, these clients would wait for good.
            while self._waiting.poll(0):
                self._listener.accept()[0].close()

    def stop(self) -> None:
        files.discard(self.address)
        if self._process:
            self._process.kill()
            self._process.wait()


_lock = threading.Lock()
# By the store that each has its images from.
_servers: dict[str, Server] = {}


def start(context: Context, request: op.StartApi) -> str:
    store = request.env.get("SDOCKER_STORE", "")
    with _lock:
        if store not in _servers:
            _servers[store] = Server(request, context.job.storage.directory)
        return _servers[store].address


def stop() -> None:
    """Their connections to the keeper would keep that from ending."""
    with _lock:
        while _servers:
            _servers.popitem()[1].stop()
