"""Runs skopeo as the user, with their logins, proxies and certificates, and again after a passing fault."""

import base64
import contextlib
import ipaddress
import json
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Sequence

from ..common import programs
from ..common.errors import SdockerError
from ..plan import references
from ..wire.store import Places
from ..wire.values import Login

RETRY_SECONDS = (1, 2, 4, 8)
# skopeo's own --retry-times leaves out a 5xx in many releases.
PASSING = re.compile(
    r"(?i:status ?(code)?( from registry)?):? 5\d\d\b|\bEOF\b|connection reset|broken pipe|i/o timeout"
    r"|handshake timeout|stream error|GOAWAY|server closed"
)
UNREADABLE_LOGINS = re.compile(r"getting username and password|error getting credentials")

Watch = Callable[[], None]


class Failed(SdockerError):
    """Carries the registry's or skopeo's own words."""


def _is_insecure(registry: str, places: Places) -> bool:
    """Whether Docker would reach this registry without TLS."""
    if registry in places.insecure:
        return True
    networks = [ipaddress.ip_network(each, strict=False) for each in (*places.insecure, "127.0.0.0/8") if "/" in each]
    with contextlib.suppress(OSError, ValueError):
        found = socket.getaddrinfo(references.host_of(registry), None)
        return any(ipaddress.ip_address(each[4][0]) in network for each in found for network in networks)
    return False


def _auths(login: Login) -> dict[str, object]:
    secret = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    return {login.registry: {"auth": secret, "identitytoken": login.token}}


def _cause(errors: bytes) -> str:
    """Returns the message of the last line that skopeo has logged."""
    line = errors.decode(errors="replace").strip().rpartition("\n")[2]
    message = re.sub(r'^time=\S+ level=\w+ msg="(.*)"$', r"\1", line).replace('\\"', '"')
    # It begins so whatever has gone wrong.
    return re.sub(r'^Error parsing image name "[^"]*": ', "", message)


def run(words: Sequence[str], given: bytes = b"", watch: Watch | None = None, fds: Sequence[int] = ()) -> bytes:
    """Runs skopeo once, and returns what it prints. `watch` is called meanwhile, and ends it by raising."""
    argv = [programs.require("skopeo"), *words]
    if setpriv := shutil.which("setpriv"):
        # A download must not go on after a signal has ended this process.
        argv = [setpriv, "--pdeathsig", "KILL", *argv]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=fds) as process:
        try:
            while True:
                try:
                    output, errors = process.communicate(given, timeout=0.5)
                    break
                except subprocess.TimeoutExpired:
                    given = b""
                    if watch:
                        watch()
        finally:
            process.kill()
    if process.returncode:
        raise Failed(_cause(errors) or f"skopeo ended with status {process.returncode}")
    return output


class Session:
    """A user's dealings with one registry."""

    def __init__(self, registry: str, places: Places, login: Login | None, progress: Callable[[str], None]) -> None:
        self.registry = registry
        self.progress = progress
        self.pauses: Sequence[int] = RETRY_SECONDS
        self._is_insecure = _is_insecure(registry, places)
        self._login = login

    def _once(self, words: Sequence[str], side: str, watch: Watch | None, fds: Sequence[int]) -> bytes:
        if self._is_insecure:
            words = [*words, f"--{side}tls-verify=false"]
        if self._login:
            with open(os.memfd_create("sdocker-login"), "w") as file:
                json.dump({"auths": _auths(self._login)}, file)
                file.flush()
                words = [*words, f"--{side}authfile=/proc/self/fd/{file.fileno()}"]
                return run(words, watch=watch, fds=[*fds, file.fileno()])
        try:
            # skopeo looks for a login itself, and so finds those of Podman too.
            return run(words, watch=watch, fds=fds)
        except Failed as error:
            if not UNREADABLE_LOGINS.search(error.message):
                raise
        # A missing credential helper or a closed runtime directory must not stop a pull that needs no login.
        return run([*words, f"--{side}no-creds"], watch=watch, fds=fds)

    def run(
        self, words: Sequence[str], side: str = "", watcher: Callable[[], Watch] | None = None, fds: Sequence[int] = ()
    ) -> bytes:
        """Returns what skopeo prints. `side` is "src-" or "dest-" for a copy, and `watcher` makes each try's watch."""
        pauses = iter(self.pauses)
        while True:
            try:
                return self._once(words, side, watcher() if watcher else None, fds)
            except Failed as error:
                fault = PASSING.search(error.message)
                pause = next(pauses, None)
                if fault is None or pause is None:
                    raise
            self.progress(f"{self.registry} failed ({fault[0]}); trying again in {pause} s")
            time.sleep(pause)


def check_login(login: Login, places: Places, scratch: str) -> None:
    """Raises unless the registry accepts the login. skopeo keeps it in `scratch`, a directory."""
    words = [f"--command-timeout={places.stall_seconds}s", "login", f"--authfile={scratch}/auth.json"]
    if _is_insecure(login.registry, places):
        words.append("--tls-verify=false")
    try:
        run([*words, f"--username={login.username}", "--password-stdin", login.registry], login.password.encode())
    except Failed as error:
        cause = f"can't log in to {login.registry}: {error.message[-400:]}"
        raise SdockerError(cause, "check the registry's name, your own, and the password") from None
