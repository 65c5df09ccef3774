"""Finds the job's engine on this node, and has the keeper start it at its first use."""

import contextlib
import fcntl
import json
import os
import select
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from ..common import programs, signals
from ..common.errors import SdockerError
from ..devices import observe
from ..devices.driver import SYSTEM_PATH
from ..images import places
from ..keeper.client import Keeper, needs_keeper
from ..task.run import backend
from ..wire import config, schema
from ..wire import operations as op
from . import scripts, settings, task
from .layouts import Owners

START_SECONDS = 120
# The engine outlives the step that starts it, so it gets little of that step's environment.
INHERITED = ("HOME", "LANG", "TZ", "SSL_CERT_FILE", "SSL_CERT_DIR")
CLIENT_DEFAULTS = {
    # The job's end removes everything anyway.
    "TESTCONTAINERS_RYUK_DISABLED": "true",
    # Root's files are the user's already, and it would give them to an id of the range.
    "MINIWDL__FILE_IO__CHOWN": "false",
}


def _real_docker() -> str:
    """Returns the path of Docker's own command, and not of the link that `as-docker` makes."""
    found = (shutil.which("docker", path=directory) for directory in (*os.get_exec_path(), *SYSTEM_PATH.split(":")))
    return next(os.path.realpath(path) for path in found if path and not os.path.realpath(path).endswith("/sdocker"))


def _path() -> str:
    """Returns the engine's PATH. The user may have brought its programs themselves."""
    found = [os.path.dirname(programs.require(name)) for name in ("dockerd", "rootlesskit", "slirp4netns")]
    system = SYSTEM_PATH.split(":")
    return ":".join([*(directory for directory in dict.fromkeys(found) if directory not in system), *system])


def _write_json(path: str, value: object) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(schema.encode(value))


class Engine:
    def __init__(self) -> None:
        keeper = backend(need="lasting")
        if not isinstance(keeper, Keeper):
            raise needs_keeper("the job's own Docker")
        self._keeper = keeper
        self.places = keeper.ask(op.LocateEngine())
        self.socket = f"{self.places.runtime}/docker.sock"
        self.log = f"{self.places.data}/log"
        self.docker = f"{self.places.data}/client/docker"

    def answers(self) -> bool:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(START_SECONDS)
            connection.connect(self.socket)
            connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            return connection.recv(12).endswith(b"200")
        return False

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with open(f"{self.places.runtime}/lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _prepare(self, chosen: settings.Networks) -> None:
        data, runtime = self.places.data, self.places.runtime
        gpus = self._keeper.ask(op.PlanEngineGpus())
        _write_json(f"{data}/gpus.json", gpus)
        if gpus.gpus:
            _write_json(f"{runtime}/cdi/nvidia.json", settings.cdi_spec(self.places, gpus))
        _write_json(
            f"{data}/config/docker/daemon.json",
            settings.of_dockerd(self.places, places.of_node(config.read()), chosen, gpus),
        )
        scripts.write(data, _path())
        # rootlesskit's resolv.conf lacks the domains by which short names are found.
        with open(f"{data}/search", "w") as file, contextlib.suppress(OSError), open("/etc/resolv.conf") as resolver:
            file.writelines(line for line in resolver if line.startswith(("search", "domain")))
        os.makedirs(os.path.dirname(self.docker), exist_ok=True)
        certificates = filter(os.path.isdir, (os.path.expanduser("~/.config/docker/certs.d"), "/etc/docker/certs.d"))
        for source, link in ((_real_docker(), self.docker), (next(certificates, ""), f"{data}/config/docker/certs.d")):
            if source and not os.path.lexists(link):
                os.symlink(source, link)

    def _spawn(self) -> int:
        """Has the keeper start rootlesskit, and returns a pidfd of that."""
        data, runtime = self.places.data, self.places.runtime
        with open("/proc/net/route") as table:
            chosen = settings.networks(self.places.subnet, settings.routed(table.read()))
        self._prepare(chosen)
        env = {name: value for name, value in os.environ.items() if name.upper() in INHERITED}
        env |= task.proxies(os.environ, chosen.gateway)
        # BuildKit's quicker way to find a step's changes turns a hard link to an earlier step's file into a copy.
        env["BUILDKIT_DEBUG_FORCE_OVERLAY_DIFF"] = "false"
        env["PATH"] = f"{data}/bin:{_path()}"
        env |= {"XDG_RUNTIME_DIR": runtime, "XDG_CONFIG_HOME": f"{data}/config", "XDG_DATA_HOME": f"{data}/share"}
        argv = [f"{data}/bin/rootlesskit", f"--state-dir={runtime}/kit"]
        argv += ["--net=slirp4netns", f"--cidr={chosen.outside}", "--mtu=65520", "--port-driver=builtin"]
        argv += ["--propagation=rslave", "--copy-up=/etc", "--copy-up=/run", "start-dockerd"]
        self._keeper.ask(op.StartEngine(tuple(argv), env))
        return self._keeper.handles.pop()

    def _failure(self) -> SdockerError:
        if programs.version("dockerd", "--version") < settings.OLDEST_DOCKER:
            return SdockerError(
                "the job's Docker did not start: it is too old", f"for an admin: {settings.NEWER_DOCKER}"
            )
        with open(self.log, errors="replace") as log:
            lines = [line for line in log if "level=info" not in line and "level=warn" not in line]
        cause = " ".join(lines[-3:]).strip()[-600:] or f"it did not answer within {START_SECONDS} s"
        return SdockerError(f"the job's Docker did not start: {cause}", "`sdocker engine logs` has more")

    def start(self, meanwhile: Callable[[], object] = lambda: None) -> "Engine":
        """Starts it unless it runs, and gives the containers that start from now on this task's surroundings.

        dockerd sleeps for a second as it starts, and `meanwhile` can use that.
        """
        task.record(self.places.data, self.places.subnet)
        with self._alone():
            if self.answers():
                return self
            with open(self._spawn(), "rb", 0) as process:
                meanwhile()
                deadline = time.monotonic() + START_SECONDS
                while not self.answers():
                    has_ended = select.select([process], [], [], 0.02)[0]
                    if has_ended or time.monotonic() > deadline:
                        raise self._failure()
        return self

    def stop_with_job(self) -> "Engine":
        """Has the containers stopped gently at the job's end. Whoever may start some calls this."""
        self._keeper.ask(op.StopEngineWithJob())
        return self

    def stop(self) -> None:
        """Stops the engine. Its images and volumes stay until the job ends."""
        with self._alone():
            self._keeper.ask(op.StopEngine())

    def owners(self) -> Owners:
        maps = self.places.ids
        uids, gids = ([range(first, first + count) for first, _, count in lines] for lines in (maps.users, maps.groups))
        return Owners(uids, gids)

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """Returns these variables with those that lead a client to the engine."""
        others = ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")
        env = CLIENT_DEFAULTS | {name: given[name] for name in given if name not in others}
        path = f"{os.path.dirname(self.docker)}:{given.get('PATH', SYSTEM_PATH)}"
        return env | {"DOCKER_HOST": f"unix://{self.socket}", "PATH": path}

    def call(self, *words: str, **options: Any) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            [self.docker, *words], env=self.environment(os.environ), text=True, check=False, **options
        )

    def ask(self, *words: str, stdin: int | None = subprocess.DEVNULL) -> Any:
        """Returns what Docker's command prints as JSON, or None if it fails."""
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
