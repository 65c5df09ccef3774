"""The way out of a container's own network: a slirp4netns, which makes each connection anew as the user."""

import os
import subprocess
import time

from ..common import forks, programs, syscalls
from ..common.errors import SdockerError
from ..plan.model import BRIDGE_SUBNET

PROGRAM, TUNNEL = "slirp4netns", "/dev/net/tun"
WITHOUT = "--network host needs none, nor does --network none, which works with -p"
# How long an ended container's last data may take to leave.
FLUSH_SECONDS = 2


def require() -> str:
    """Returns the program's path, or raises if this node can't give a container a bridge."""
    node = os.uname().nodename
    program = programs.find(PROGRAM)
    if program is None:
        message = f"the bridge network needs {PROGRAM}, which is not installed on {node}"
        raise SdockerError(message, f"{programs.how_to_get(PROGRAM)}; {WITHOUT}")
    if not os.access(TUNNEL, os.R_OK | os.W_OK):
        message = f"the bridge network needs {TUNNEL}, which you can't open on {node}"
        raise SdockerError(message, f"ask the admins for `modprobe tun; chmod 666 {TUNNEL}`; {WITHOUT}")
    return program


def _socket_tables(users: int, network: int) -> forks.Answer:
    syscalls.enter_namespace(users, syscalls.USER_NAMESPACE)
    syscalls.enter_namespace(network, syscalls.NETWORK_NAMESPACE)
    paths = filter(os.path.exists, ("/proc/self/net/tcp", "/proc/self/net/tcp6"))
    return forks.Answer(fds=[os.open(path, os.O_RDONLY) for path in paths])


def _has_unsent_data(table: int) -> bool:
    with open(table, closefd=False) as file:
        file.seek(0)
        rows = [line.split() for line in file][1:]
    return any(int(row[4].partition(":")[0], 16) for row in rows)


class Bridge:
    def __init__(self, users: int, network: int) -> None:
        """Connects the namespace `network`, which belongs to the user namespace `users`."""
        argv = [require(), "--configure", "--mtu=65520", f"--cidr={BRIDGE_SUBNET}", "--netns-type=path"]
        self._tables = forks.call(lambda: _socket_tables(users, network), users, network).fds
        # The program ends when the second pipe closes, and so also if the keeper is killed.
        (ready, their_ready), (their_lifeline, self._lifeline) = os.pipe(), os.pipe()
        argv += [f"--ready-fd={their_ready}", f"--exit-fd={their_lifeline}", f"--userns-path=/proc/self/fd/{users}"]
        with open(os.memfd_create("errors"), errors="replace") as errors, open(ready, "rb", 0) as readiness:
            self._process = subprocess.Popen(
                [*argv, f"/proc/self/fd/{network}", "eth0"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                pass_fds=(users, network, their_ready, their_lifeline),
            )
            os.close(their_ready)
            os.close(their_lifeline)
            if not readiness.read(1):
                self.close()
                errors.seek(0)
                lines = [line.strip() for line in errors if not line.startswith("WARNING")]
                raise SdockerError(f"{PROGRAM} failed: {'; '.join(lines)[:400]}", WITHOUT)

    def close(self) -> None:
        """A command may end as soon as it has written to a socket, so what it has written is let out first."""
        deadline = time.monotonic() + FLUSH_SECONDS
        while any(map(_has_unsent_data, self._tables)) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._process.kill()
        self._process.wait()
        for fd in (*self._tables, self._lifeline):
            os.close(fd)
