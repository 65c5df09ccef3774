"""POST /build, which runs `sdocker build` on the context that the client sends."""

import base64
import contextlib
import gzip
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from ..common import workers
from ..common.errors import SdockerError, last_reported
from ..common.itself import SELF
from ..images import logins
from ..plan import references
from ..wire import operations as op
from . import answers, http, image_work, images, node
from .body import Fields
from .http import Answer, BadRequest, Request, Routes, Unserved

# The flag of `sdocker build` for each parameter. OPTIONS take a value, and may come several times.
OPTIONS = {"t": "tag", "dockerfile": "file", "target": "target", "extrahosts": "add-host", "shmsize": "shm-size"}
SWITCHES = {"nocache": "--no-cache", "pull": "--pull", "q": "--quiet"}
UNSERVED = (
    *("remote", "squash", "outputs", "session", "isolation", "securityopt", "cgroupparent", "ulimits"),
    *("memory", "memswap", "cpushares", "cpusetcpus", "cpusetmems", "cpuperiod", "cpuquota"),
)
EMPTY = ("", "0", "null", "[]", "default")
COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")
# Clients expect these lines last, after the ID.
TAGGED = "Successfully tagged"

route = Routes()


def _parameter(request: Request, name: str, kind: type) -> Any:
    try:
        value = json.loads(request.text(name, "null")) or kind()
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise BadRequest(f"invalid JSON in {name}")
    return value


def _words(request: Request) -> list[str]:
    for name in UNSERVED:
        if request.text(name).lower() not in (*EMPTY, "false"):
            raise Unserved(f"{name} of a build")
    if request.text("version", "1") != "1":
        raise Unserved("a session of BuildKit's; set DOCKER_BUILDKIT=0")
    images.check_platform(request)
    words = [word for name, word in SWITCHES.items() if request.flag(name)]
    for name, option in OPTIONS.items():
        nothing = ("", "0") if name == "shmsize" else ("",)
        words += [f"--{option}={value}" for value in request.query.get(name, ()) if value not in nothing]
    if request.text("networkmode") not in (*EMPTY, "bridge"):
        words.append(f"--network={request.text('networkmode')}")
    # An argument with no value leaves the Dockerfile's default.
    arguments = {name: value for name, value in _parameter(request, "buildargs", dict).items() if value is not None}
    words += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    words += [f"--label={name}={value}" for name, value in _parameter(request, "labels", dict).items()]
    return words + [f"--cache-from={name}" for name in _parameter(request, "cachefrom", list)]


@contextlib.contextmanager
def _with_logins(request: Request) -> Iterator[dict[str, str]]:
    """Gives the build's variables. The client's logins go into a config in memory, beside the user's plugins."""
    auths = {}
    for server, entry in images.decoded_header(request, "X-Registry-Config").items():
        if login := images.credentials(Fields(entry, "a login")):
            username, password, token = login
            pair = base64.b64encode(f"{username}:{password}".encode()).decode()
            auths[server] = {"auth": pair, "identitytoken": token}
    if not auths:
        yield {**os.environ}
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        with open(f"{directory}/config.json", "w") as file:
            json.dump({"auths": auths}, file)
        os.symlink(f"{os.path.dirname(logins.path())}/cli-plugins", f"{directory}/cli-plugins")
        yield os.environ | {"DOCKER_CONFIG": directory}


def _lines(process: "subprocess.Popen[bytes]", is_quiet: bool) -> Iterator[bytes]:
    """Passes the output on, and raises the error that it ends with."""
    assert process.stdout
    ours = ""
    buildkits = ""
    for data in process.stdout:
        text = data.decode(errors="replace")
        if text.startswith(("sdocker: error: ", "sdocker: hint: ")):
            ours += text
        elif text.startswith("ERROR: "):
            buildkits = text.removeprefix("ERROR: ").rstrip("\n")
        if not (is_quiet or text.startswith(TAGGED)):
            yield http.json_line({"stream": text})
    if not process.wait():
        return
    if buildkits:
        raise SdockerError(buildkits)
    raise last_reported(ours) or SdockerError("the build failed")


def _build(request: Request, words: list[str], context: IO[bytes]) -> answers.Chunks:
    with context, _with_logins(request) as env, tempfile.NamedTemporaryFile("r") as id_file:
        argv = [*SELF, "build", "--progress=plain", f"--iidfile={id_file.name}", *words, "-"]
        pipes: dict[str, Any] = {"stdin": context, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(argv, env=env, **pipes) as process:
            try:
                yield b""
                yield from _lines(process, request.flag("q"))
            finally:
                process.terminate()
        image_id = id_file.read()
    yield http.json_line({"aux": {"ID": image_id}})
    if request.flag("q"):
        yield http.json_line({"stream": f"{image_id}\n"})
        return
    yield http.json_line({"stream": f"Successfully built {image_id[7:19]}\n"})
    for name in filter(None, request.query.get("t", ())):
        yield http.json_line({"stream": f"{TAGGED} {references.parse(name).short}\n"})


def _spool(body: Iterator[bytes], file: IO[bytes]) -> None:
    """Writes the context to the file, compressed.

    buildx takes a plain archive for a Dockerfile if it starts with a PAX header, as docker-py's does.
    """
    start = b""
    while len(start) < 6 and (chunk := next(body, b"")):
        start += chunk
    if start.startswith(COMPRESSED):
        file.writelines(itertools.chain([start], body))
        return
    with gzip.GzipFile("", "wb", compresslevel=0, fileobj=file) as wrapped:
        wrapped.writelines(itertools.chain([start], body))


@route("POST", "/build")
def build(request: Request) -> Answer:
    words = _words(request)
    try:
        places = node.ask(op.LocateEngine())
    except SdockerError as error:
        hint = f"build it elsewhere and pull it, or: {error.hint}"
        raise SdockerError(f"an image can't be built in this job: {error.message}", hint) from None
    context = tempfile.TemporaryFile(dir=places.data)  # noqa: SIM115
    _spool(request.body, context)
    context.seek(0)
    return answers.progress(_build(request, words, context))


@route("POST", "/build/prune")
def prune(request: Request) -> Answer:
    request.filters(())
    if request.number("keep-storage"):
        raise Unserved("keep-storage of a build cache's pruning")
    return {"CachesDeleted": None, "SpaceReclaimed": workers.result(image_work.prune_build_cache)}
