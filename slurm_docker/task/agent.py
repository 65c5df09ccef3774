"""Runs Slurm's commands outside, as the same user and in the same task, for a container that asks.

Inside, those commands are the shim (see call.c). This grants nothing: the user could run them anyway.
"""

import os
import select
import shutil
import signal
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from .. import launcher
from ..common.errors import EXIT_FAILED, SdockerError
from ..common.frozen import dataclass
from ..common.units import is_within
from ..plan.model import SLURM_COMMANDS
from ..wire import shim_protocol
from ..wire.values import Mount

RemoteShell = Callable[[Sequence[str], Mapping[str, str]], tuple[list[str], dict[str, str]]]
# These describe the container, and would mislead a program outside.
INSIDE_ONLY = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PWD", "HOME", "CUDA_VISIBLE_DEVICES", "SDOCKER_AGENT")
EXIT_SSH_FAILED = 255


@dataclass(frozen=True)
class Agent:
    outside_env: Mapping[str, str]
    inside_env: Mapping[str, str]
    # The variables that the user gave with -e.
    given: Mapping[str, str]
    mounts: Sequence[Mount]
    directory: str
    remote_shell: RemoteShell | None

    def _environment(self, now: Mapping[str, str]) -> dict[str, str]:
        """The task's own, with the changes that were made inside. The image's variables stay inside."""
        changed = {
            name: value for name, value in now.items() if self.inside_env.get(name) != value or name in self.given
        }
        env = {
            name: value
            for name, value in self.outside_env.items()
            if name in now or name not in self.inside_env or name in INSIDE_ONLY
        }
        return env | {name: value for name, value in changed.items() if name not in INSIDE_ONLY}

    def _outside(self, directory: str) -> str:
        for mount in reversed(self.mounts):
            if mount.kind == "bind" and is_within(directory, mount.target):
                return os.path.normpath(os.path.join(mount.source, os.path.relpath(directory, mount.target)))
        return self.directory

    def translate(self, argv: Sequence[str], env: Mapping[str, str], directory: str) -> bytes:
        if argv[0] == "ssh" and self.remote_shell:
            # As with a real ssh, neither the environment nor the directory goes along.
            (words, outside), directory = self.remote_shell(argv[1:], self.outside_env), self.directory
        elif argv[0] in SLURM_COMMANDS:
            words, outside, directory = [*argv], self._environment(env), self._outside(directory)
        else:
            raise SdockerError(f"{argv[0]} can't be run outside", f"these can: {', '.join(SLURM_COMMANDS)}")
        program = shutil.which(words[0], path=self.outside_env.get("PATH", "") + ":/usr/local/bin:/usr/bin")
        if program is None:
            raise SdockerError(f"{words[0]} is not installed on {os.uname().nodename}", "is it on the job's PATH?")
        return shim_protocol.spec([program, *words[1:]], outside | {"PWD": directory}, directory)


def _answer(agent: Agent, connection: socket.socket) -> NoReturn:
    _, fds, _, _ = socket.recv_fds(connection, shim_protocol.WORD.size, 1)
    with open(fds[0], "rb") as file:
        file.seek(0)
        argv, env, directory = shim_protocol.parse_spec(file.read())
    try:
        status = 0
        reply = agent.translate(argv, env, directory)
    except SdockerError as error:
        status = EXIT_SSH_FAILED if argv[0] == "ssh" else EXIT_FAILED
        reply = os.fsencode(f"sdocker: error: {error.message}\nsdocker: hint: {error.hint}\n")
    with open(shim_protocol.as_file(reply), "rb") as file:
        socket.send_fds(connection, [shim_protocol.WORD.pack(shim_protocol.CALL, status)], [file.fileno()])
    if status:
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection.set_inheritable(True)
    os.execve(launcher.PROGRAM, ["sdocker", "monitor", str(connection.fileno())], {})


def _serve(agent: Agent, listener: socket.socket, client: int) -> None:
    # A session of its own, so that a command here is in no background group of the task's terminal.
    os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in (listener.fileno(), client, null):
            os.dup2(null, fd) if fd <= 2 else os.closerange(fd, fd + 1)
    poller = select.poll()
    for fd in (listener.fileno(), client):
        poller.register(fd, select.POLLIN)
    while client not in dict(poller.poll()):
        with listener.accept()[0] as connection:
            # An abstract socket has no file mode to keep others out.
            uid = struct.unpack("=iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
            if uid == os.getuid() and os.fork() == 0:
                _answer(agent, connection)


def new_address() -> str:
    return f"sdocker-agent-{os.urandom(12).hex()}"


def start(agent: Agent) -> None:
    """Forks a process that serves until this one ends."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{agent.inside_env['SDOCKER_AGENT']}")
        listener.listen(socket.SOMAXCONN)
        client = os.pidfd_open(os.getpid())
        if os.fork() == 0:
            try:
                _serve(agent, listener, client)
            finally:
                os._exit(0)
        os.close(client)
