"""Talks to registries through skopeo, as the user: with their logins, proxies and certificates."""

import base64
import contextlib
import ipaddress
import json
import os
import re
import select
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..common import programs, streams
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import show_size
from ..plan import references
from ..plan.references import HUB, Reference
from ..wire.store import Places
from ..wire.values import Login
from . import archives
from .packed import Layer, Packed

MAX_JSON = 4 * 1024 * 1024
TELL_SECONDS = 2


class Failed(SdockerError):
    """Carries the registry's or skopeo's own words."""


def _is_insecure(registry: str, places: Places) -> bool:
    """As Docker decides it."""
    if registry in places.insecure:
        return True
    networks = [ipaddress.ip_network(each, strict=False) for each in (*places.insecure, "127.0.0.0/8") if "/" in each]
    with contextlib.suppress(OSError, ValueError):
        found = socket.getaddrinfo(references.host_of(registry), None)
        return any(ipaddress.ip_address(each[4][0]) in network for each in found for network in networks)
    return False


@contextlib.contextmanager
def _options(
    registry: str, places: Places, login: Login | None, prefix: str = ""
) -> Iterator[tuple[list[str], list[int]]]:
    """skopeo's arguments for one registry, and the descriptors that they name. With no login, it finds its own."""
    words = [f"--{prefix}tls-verify=false"] * _is_insecure(registry, places)
    if login is None:
        yield words, []
        return
    entry = {"auth": base64.b64encode(f"{login.username}:{login.password}".encode()).decode()}
    with open(os.memfd_create("sdocker-login"), "w") as file:
        json.dump({"auths": {login.registry: entry | {"identitytoken": login.token}}}, file)
        file.flush()
        yield [*words, f"--{prefix}authfile=/proc/self/fd/{file.fileno()}"], [file.fileno()]


class Remote:
    """One image, through skopeo's proxy. Unlike `skopeo copy`, that streams just the layers that are asked for."""

    def __init__(self, channel: socket.socket, seconds: int, progress: Callable[[str], None], label: str) -> None:
        self._channel, self._seconds, self._progress, self._label = channel, seconds, progress, label
        self._done, self._total, self._told = 0, 0, time.monotonic()
        channel.settimeout(seconds)

    def _stalled(self) -> Failed:
        return Failed(f"nothing arrived for {self._seconds} s")

    def _send(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._channel.send(json.dumps({"method": method, "args": arguments}).encode())

    def _receive(self) -> tuple[Any, list[int]]:
        try:
            text, fds, _, _ = socket.recv_fds(self._channel, 64 * 1024, 1)
        except TimeoutError:
            raise self._stalled() from None
        except ConnectionError:
            text, fds = b"", []
        reply = json.loads(text or b'{"error": "skopeo has ended; it must be version 1.9 or later"}')
        if not reply.get("success"):
            raise Failed(reply["error"])
        return reply, fds

    def _stream(self, method: str, *arguments: object) -> tuple[Any, Iterator[bytes]]:
        def chunks(pipe: IO[bytes]) -> Iterator[bytes]:
            with pipe:
                while select.select([pipe], [], [], self._seconds)[0]:
                    if not (chunk := pipe.read(streams.CHUNK)):
                        self._receive()
                        return
                    yield chunk
            raise self._stalled()

        self._send(method, *arguments)
        reply, (fd,) = self._receive()
        # skopeo closes its end only when it is asked how it went.
        self._send("FinishPipe", reply["pipeid"])
        return reply["value"], chunks(open(fd, "rb", buffering=0))

    def _small(self, method: str, handle: int) -> tuple[Any, bytes]:
        value, chunks = self._stream(method, handle)
        if len(text := streams.as_file(chunks).read(MAX_JSON)) == MAX_JSON:
            raise Failed("its manifest or config is larger than 4 MiB")
        return value, text

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._done += len(chunk)
            if time.monotonic() > self._told + TELL_SECONDS:
                self._told = time.monotonic()
                self._progress(f"{self._label}: {show_size(self._done)} of {show_size(max(self._total, self._done))}")
            yield chunk

    def _layer(self, handle: int, descriptor: Any) -> Layer:
        def read() -> Iterator[bytes]:
            _, blob = self._stream("GetBlob", handle, descriptor["digest"], descriptor["size"])
            file = streams.as_file(self._counted(blob))
            yield from archives.unpacked(file)
            file.read()

        self._total += descriptor["size"]
        return Layer(read)

    def initialize(self) -> None:
        self._send("Initialize")
        self._receive()

    def open(self, image: Reference) -> tuple[Packed, str]:
        """With its manifest's digest."""
        self._send("OpenImage", f"docker://{image}")
        handle = self._receive()[0]["value"]
        digest, manifest = self._small("GetManifest", handle)
        layers = [self._layer(handle, each) for each in json.loads(manifest)["layers"] or ()]
        return Packed(self._small("GetFullConfig", handle)[1], layers, [self._label]), image.digest or digest


@contextlib.contextmanager
def _remote(
    source: Reference, label: str, places: Places, login: Login | None, progress: Callable[[str], None]
) -> Iterator[tuple[Packed, str]]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, _options(source.registry, places, login) as (options, fds):
        argv = [programs.require("skopeo"), "experimental-image-proxy", "--sockfd=0", *options]
        with theirs:
            quiet = subprocess.DEVNULL
            skopeo = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, pass_fds=fds)
        try:
            remote = Remote(ours, places.stall_seconds, progress, label)
            remote.initialize()
            yield remote.open(source)
        finally:
            skopeo.kill()
            skopeo.wait()


@contextlib.contextmanager
def opened(
    image: Reference, places: Places, login: Login | None, progress: Callable[[str], None]
) -> Iterator[tuple[Packed, str]]:
    """With its manifest's digest. As in Docker, the node's mirrors stand in for Docker Hub if they can."""
    with contextlib.ExitStack() as stack:
        try:
            for mirror in places.mirrors if image.registry == HUB else ():
                host, _, path = re.sub(r"^https?://", "", mirror).rstrip("/").partition("/")
                source = replace(image, registry=host, path=f"{path}/{image.path}".lstrip("/"))
                trusting = replace(places, insecure=(*places.insecure, *[host] * mirror.startswith("http:")))
                with contextlib.suppress(Failed):
                    found = stack.enter_context(_remote(source, str(image), trusting, None, progress))
                    break
            else:
                found = stack.enter_context(_remote(image, str(image), places, login, progress))
            yield found
        except Failed as error:
            raise references.pull_failure(image, error.message) from None


def _run(argv: list[str], fds: list[int], what: str, given: str = "") -> str:
    done = subprocess.run(
        [programs.require("skopeo"), *argv], input=given, capture_output=True, text=True, pass_fds=fds, check=False
    )
    if done.returncode:
        cause = re.sub(r'^time=\S+ level=\w+ msg="(.*)"$', r"\1", done.stderr.strip().rpartition("\n")[2])
        raise SdockerError(f"can't {what}: {cause[-400:]}", "check the name, and your login with `sdocker login`")
    return done.stdout


def push(archive: str, image: Reference, places: Places, login: Login | None) -> str:
    """Returns the manifest's digest."""
    with _options(image.registry, places, login, "dest-") as (options, fds):
        argv = ["--insecure-policy", "copy", "--quiet", "--retry-times=2", f"--digestfile={archive}.digest", *options]
        _run([*argv, f"docker-archive:{archive}", f"docker://{image}"], fds, f"push {image.short}")
    with open(f"{archive}.digest") as file:
        return file.read().strip()


def check_login(login: Login, places: Places, scratch: str) -> None:
    """skopeo keeps the login in `scratch`, a directory."""
    with _options(login.registry, places, None) as (options, _):
        argv = [f"--command-timeout={places.stall_seconds}s", "login", f"--authfile={scratch}/auth.json", *options]
        argv += [f"--username={login.username}", "--password-stdin", login.registry]
        _run(argv, [], f"log in to {login.registry}", login.password)
