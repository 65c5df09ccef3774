"""Connections to Docker, with its failures turned into ours."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import docker
import requests
import tomli
import urllib3

from ..common.errors import SdockerError
from ..wire.config import Docker

# Later versions change the shapes of answers, and Docker 29 accepts nothing earlier.
NEWEST_API = (1, 44)
PING_SECONDS = 10
# Under systemd, Docker's socket outlives a restart, so its age alone can't show that an answer is still right.
FACT_SECONDS = 90
CONTAINERD_CONFIG = "/etc/containerd/config.toml"
# There while Docker runs a containerd of its own, which keeps its layers below Docker's directory.
OWN_CONTAINERD = "/run/docker/containerd/containerd.sock"
Watch = Callable[[Callable[[], None]], None]


class Unreachable(SdockerError):
    """Docker is down or hung."""


class Refused(SdockerError):
    def __init__(self, status: int, explanation: str) -> None:
        super().__init__(f"Docker: {explanation}", "if the cause is not in your command, tell the admins")
        self.status = status
        self.explanation = explanation


class Transfers:
    """Our pulls, commits and builds that are under way. A prune would take their new layers from them.

    Not saves and loads, which a user can stall for good. A prune spares a load, and any image that has a name.
    """

    def __init__(self) -> None:
        self._lock, self._count = threading.Lock(), 0

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        with self._lock:
            self._count += 1
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1

    def if_none(self, work: Callable[[], object]) -> bool:
        """Returns whether the work was done. None begins meanwhile."""
        with self._lock:
            if not self._count:
                work()
            return not self._count


class EngineMemory:
    """What outlasts a request. An Engine doesn't, as the policy may change."""

    def __init__(self) -> None:
        self.transfers = Transfers()
        # Docker's answers, each with its socket's identity and its time.
        self.facts: dict[str, tuple[object, float, Any]] = {}


class Engine:
    def __init__(self, config: Docker, memory: EngineMemory | None = None, fact_seconds: float = FACT_SECONDS) -> None:
        self.config, self.memory, self._fact_seconds = config, memory or EngineMemory(), fact_seconds

    @contextlib.contextmanager
    def _connect(self, version: str, seconds: float) -> Iterator[Any]:
        # A client for each call: the SDK keeps a pool per URL, and evicts pools that other threads are using.
        try:
            with docker.APIClient(f"unix://{self.config.socket}", version=version, timeout=seconds) as client:
                # Or each request would search the environment and ~/.netrc for proxies and logins.
                client.trust_env = False
                yield client
        except docker.errors.APIError as error:
            raise Refused(error.status_code or 0, str(error.explanation or error)) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise self.unreachable(error, seconds) from None

    def unreachable(self, error: Exception, seconds: float) -> Unreachable:
        node = os.uname().nodename
        if "timed out" in str(error):
            return Unreachable(
                f"Docker on {node} did not answer within {seconds:g} s", "try another node, and tell the admins"
            )
        return Unreachable(
            f"Docker is not running on {node} (no answer at {self.config.socket})",
            "an admin can start it: systemctl start docker",
        )

    def call(self, seconds: float | None = None) -> contextlib.AbstractContextManager[Any]:
        return self._connect(self.api_version(), seconds or self.config.timeout_seconds)

    def quick_call(self) -> contextlib.AbstractContextManager[Any]:
        """For questions that a working Docker answers at once, so that a hung one is noticed early."""
        return self.call(min(PING_SECONDS, self.config.timeout_seconds))

    @contextlib.contextmanager
    def stream(
        self, method: str, path: str, seconds: float | None = None, watch: Watch | None = None, **options: Any
    ) -> Iterator[Any]:
        """A response that is still arriving, for the calls whose form in the SDK can't be cancelled or hides errors.

        Leaving the block ends the request. `seconds` limits each silence. `watch` is given a function that ends it
        from another thread.
        """
        with self.call() as client:
            url = f"{client.base_url}/v{client.api_version}{path}"
            with client.request(method, url, stream=True, timeout=seconds, **options) as response:
                if not response.ok:
                    explanation = response.text
                    with contextlib.suppress(ValueError, KeyError, TypeError):
                        explanation = json.loads(explanation)["message"]
                    raise Refused(response.status_code, explanation)
                if watch:
                    watch(docker.types.CancellableStream(None, response).close)
                yield response

    def events(self, path: str, **options: Any) -> Generator[dict[str, Any], None, None]:
        """Posts, and yields the lines of JSON that tell how it goes."""
        with self.stream("POST", path, **options) as response:
            for line in filter(None, response.iter_lines()):
                event = json.loads(line)
                if "errorDetail" in event:
                    raise Refused(500, event["errorDetail"].get("message", "no reason was given"))
                yield event

    def _fact(self, name: str, ask: Any) -> Any:
        try:
            status = os.stat(self.config.socket)
        except OSError as error:
            raise self.unreachable(error, 0) from None
        stamp = (status.st_ino, status.st_ctime_ns)
        known = self.memory.facts.get(name)
        if known is None or known[0] != stamp or known[1] + self._fact_seconds < time.monotonic():
            known = self.memory.facts[name] = stamp, time.monotonic(), ask()
        return known[2]

    def api_version(self) -> str:
        def ask() -> str:
            with self._connect("1.41", min(PING_SECONDS, self.config.timeout_seconds)) as client:
                answer = client.version(api_version=False)
            oldest, newest = (
                tuple(map(int, answer.get(key, "1.24").split("."))) for key in ("MinAPIVersion", "ApiVersion")
            )
            return ".".join(map(str, max(oldest, min(newest, NEWEST_API))))

        return str(self._fact("version", ask))

    def info(self) -> dict[str, Any]:
        def ask() -> Any:
            with self.call() as client:
                return client.info()

        return dict(self._fact("info", ask))

    def has_containerd_store(self) -> bool:
        return ["driver-type", "io.containerd.snapshotter.v1"] in (self.info().get("DriverStatus") or ())

    def directories(self) -> list[str]:
        """Where Docker keeps things. With the containerd store and the system's containerd, the layers are there."""

        def ask() -> list[str]:
            own = self.info()["DockerRootDir"]
            if not self.has_containerd_store() or os.path.exists(OWN_CONTAINERD):
                return [own]
            root = ""
            with contextlib.suppress(OSError, ValueError), open(CONTAINERD_CONFIG, "rb") as file:
                root = tomli.load(file).get("root", "")
            return [own, root or "/var/lib/containerd"]

        return list(self._fact("directories", ask))

    def refresh_facts(self) -> None:
        """Ahead of time, or on a quiet node each task would wait for these answers."""
        engine = Engine(self.config, self.memory, FACT_SECONDS / 3)
        with contextlib.suppress(SdockerError):
            engine.api_version()
            engine.info()
            engine.directories()
