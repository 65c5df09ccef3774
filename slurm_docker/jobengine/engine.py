"""Finds the job's engine on this node, and starts it at its first use."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from ..client import observe, signals
from ..client.site import Site
from ..common.errors import SdockerError, report
from ..privileged import syscalls
from ..rootfs.helpers import SYSTEM_PATH
from ..wire import operations as op
from ..wire import schema
from . import scripts, settings, task
from .layouts import Owners

START_SECONDS, STOP_SECONDS = 120, 60
# The engine outlives the step that starts it, so it gets little of that step's environment.
INHERITED = ("HOME", "LANG", "TZ", "SSL_CERT_FILE", "SSL_CERT_DIR")
CLIENT_DEFAULTS = {
    # The job's end removes everything anyway.
    "TESTCONTAINERS_RYUK_DISABLED": "true",
    # Root's files are the user's already, and it would give them to an id of the range.
    "MINIWDL__FILE_IO__CHOWN": "false",
}


def _real_docker() -> str:
    """Not the link that `as-docker` makes."""
    found = (shutil.which("docker", path=directory) for directory in (*os.get_exec_path(), *SYSTEM_PATH.split(":")))
    return next(os.path.realpath(path) for path in found if path and not os.path.realpath(path).endswith("/sdocker"))


def _write_json(path: str, value: object) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(schema.encode(value))


class Engine:
    def __init__(self) -> None:
        self.places = Site().ask(op.LocateEngine())
        os.makedirs(os.path.realpath(self.places.runtime), 0o700, exist_ok=True)
        self.socket, self.log = f"{self.places.runtime}/docker.sock", f"{self.places.data}/log"
        self.docker = f"{self.places.data}/client/docker"

    def answers(self) -> bool:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(START_SECONDS)
            connection.connect(self.socket)
            connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            return connection.recv(12).endswith(b"200")
        return False

    def pid(self) -> int:
        """0 unless it runs. It has this file locked for as long as it does."""
        with contextlib.suppress(FileNotFoundError), open(f"{self.places.runtime}/pid") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read() or 0)
        return 0

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with open(f"{self.places.runtime}/lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _prepare(self, node: Site, chosen: settings.Networks) -> None:
        """In the extern step, so that it sees all of the job's GPUs."""
        data, runtime = self.places.data, self.places.runtime
        gpus = node.ask(op.PlanEngineGpus(observe.task({})))
        _write_json(f"{data}/gpus.json", gpus)
        if gpus.gpus:
            _write_json(f"{runtime}/cdi/nvidia.json", settings.cdi_spec(self.places, gpus))
        _write_json(
            f"{data}/config/docker/daemon.json",
            settings.of_dockerd(self.places, node.ask(op.ReadPlaces()), chosen, gpus),
        )
        scripts.write(data)
        # rootlesskit's resolv.conf lacks the domains by which short names are found.
        with open(f"{data}/search", "w") as file, contextlib.suppress(OSError), open("/etc/resolv.conf") as resolver:
            file.writelines(line for line in resolver if line.startswith(("search", "domain")))
        os.makedirs(os.path.dirname(self.docker), exist_ok=True)
        certificates = filter(os.path.isdir, (os.path.expanduser("~/.config/docker/certs.d"), "/etc/docker/certs.d"))
        for source, link in ((_real_docker(), self.docker), (next(certificates, ""), f"{data}/config/docker/certs.d")):
            if source and not os.path.lexists(link):
                os.symlink(source, link)

    def _become(self, chosen: settings.Networks) -> NoReturn:
        data, runtime, node = self.places.data, self.places.runtime, Site()
        node.ask(op.HostEngine())
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        self._prepare(node, chosen)
        syscalls.enter_namespace(node.handles[0], syscalls.USER_NAMESPACE)
        os.close(node.handles[0])
        for name in ("uid_map", "gid_map"):
            shutil.copyfile(f"/proc/self/{name}", f"{data}/{name}")
        env = {name: value for name, value in os.environ.items() if name.upper() in INHERITED}
        env |= task.proxies(os.environ, chosen.gateway)
        # BuildKit's quicker way to find a step's changes turns a hard link to an earlier step's file into a copy.
        env["BUILDKIT_DEBUG_FORCE_OVERLAY_DIFF"] = "false"
        env |= {"PATH": f"{data}/bin:{SYSTEM_PATH}", "XDG_RUNTIME_DIR": runtime, "XDG_CONFIG_HOME": f"{data}/config"}
        argv = ["rootlesskit", f"--state-dir={runtime}/rootlesskit", "--subid-source=dynamic", "--propagation=rslave"]
        argv += ["--net=slirp4netns", f"--cidr={chosen.outside}", "--mtu=65520", "--port-driver=builtin"]
        argv += ["--copy-up=/etc", "--copy-up=/run", "start-dockerd"]
        signals.restore()
        os.execvpe(argv[0], argv, env | {"XDG_DATA_HOME": f"{data}/share"})

    def _spawn(self) -> None:
        with open("/proc/net/route") as table:
            chosen = settings.networks(self.places.subnet, settings.routed(table.read()))
        with open(f"{self.places.runtime}/pid", "w") as record, open(self.log, "ab") as log:
            fcntl.flock(record, fcntl.LOCK_EX)
            if child := os.fork():
                os.waitpid(child, 0)
                return
            try:
                os.setsid()
                if pid := os.fork():
                    os.write(record.fileno(), str(pid).encode())
                    return
                # It must keep none of the step's descriptors open, or srun would wait for it.
                for number, fd in enumerate(
                    (os.open(os.devnull, os.O_RDONLY), log.fileno(), log.fileno(), record.fileno())
                ):
                    os.dup2(fd, number)
                os.closerange(4, os.sysconf("SC_OPEN_MAX"))
                os.set_inheritable(3, True)
                os.chdir("/")
                os.umask(0o022)
                self._become(chosen)
            except SdockerError as error:
                report(error)
            except OSError as error:
                report(SdockerError(str(error)))
            finally:
                os._exit(1)

    def start(self) -> "Engine":
        """Starts it unless it runs, and gives the containers that start from now on this task's surroundings."""
        task.record(self.places.data, self.places.subnet)
        with contextlib.nullcontext() if self.answers() else self._alone():
            if not self.pid():
                self._spawn()
            deadline = time.monotonic() + START_SECONDS
            while not self.answers():
                if not self.pid() or time.monotonic() > deadline:
                    with open(self.log, errors="replace") as log:
                        lines = [line for line in log if "level=info" not in line and "level=warn" not in line]
                    cause = " ".join(lines[-3:]).strip()[-600:] or f"it did not answer within {START_SECONDS} s"
                    raise SdockerError(f"the job's Docker did not start: {cause}", "`sdocker engine logs` has more")
                time.sleep(0.02)
        return self

    def stop(self) -> None:
        """Its images and volumes stay until the job ends."""
        with self._alone():
            for number in (signal.SIGTERM, signal.SIGKILL):
                deadline = time.monotonic() + STOP_SECONDS
                if pid := self.pid():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number) if number == signal.SIGTERM else os.killpg(os.getpgid(pid), number)
                while self.pid() and time.monotonic() < deadline:
                    time.sleep(0.05)

    def owners(self) -> Owners:
        def mapped(name: str) -> list[range]:
            with open(f"{self.places.data}/{name}") as file:
                lines = [line.split() for line in file]
            return [range(int(first), int(first) + int(count)) for first, _, count in lines]

        return Owners(mapped("uid_map"), mapped("gid_map"))

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """For its clients."""
        others = ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")
        env = CLIENT_DEFAULTS | {name: given[name] for name in given if name not in others}
        path = f"{os.path.dirname(self.docker)}:{given.get('PATH', SYSTEM_PATH)}"
        return env | {"DOCKER_HOST": f"unix://{self.socket}", "PATH": path}

    def call(self, *words: str, **options: Any) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            [self.docker, *words], env=self.environment(os.environ), text=True, check=False, **options
        )

    def ask(self, *words: str, stdin: int | None = subprocess.DEVNULL) -> Any:
        """What Docker's command prints as JSON, or None if it fails."""
        done = self.call(*words, capture_output=True, stdin=stdin)
        with contextlib.suppress(ValueError):
            return None if done.returncode else json.loads(done.stdout)
        return None

    def execute(self, argv: Sequence[str]) -> NoReturn:
        signals.restore()
        try:
            os.execvpe(argv[0], [*argv], self.environment(observe.environment()))
        except OSError as error:
            raise SdockerError(f"can't execute {argv[0]}: {error.strerror}", "name a command of the node's") from None
