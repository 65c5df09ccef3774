"""Third parties' programs for the tests of Docker's API, as directories that the nodes see below /lab."""

import shutil

from . import build
from .host import run
from .settings import STATE


def _install(path, *words):
    version = (build.node_root() / "usr/bin/python3").readlink().name.removeprefix("python")
    pip = [build.tools(), "-m", "pip", "install", "--only-binary=:all:", f"--python-version={version}"]
    run(*pip, "--target", path, *words)


def _shared(name, key, make):
    if not (STATE / "share" / name).exists():
        shutil.copytree(build.cached(name, (build.SUITE, key), make), STATE / "share" / name)
    return f"/lab/{name}"


def mini_swe_agent():
    """It has only what its Docker environment imports, and nothing that talks to a model."""
    release, needs = "mini-swe-agent==2.4.6", ["pydantic", "rich", "platformdirs", "python-dotenv"]

    def make(path):
        _install(path, *needs)
        _install(path, "--no-deps", release)

    return _shared("mini-swe-agent", (release, needs), make)


def docker_py_source():
    """`source` has docker-py with its tests, and `modules` what those need."""
    release = "docker==7.0.0"
    needs = ["pytest<8", "pytest-timeout", "paramiko", "packaging", "websocket-client", "requests<2.32"]

    def make(path):
        _install(path / "modules", *needs)
        run(build.tools(), "-m", "pip", "download", "--no-deps", "--no-binary=docker", "--dest", path, release)
        (path / "source").mkdir()
        run("tar", "-xf", *path.glob("*.tar.gz"), "-C", path / "source", "--strip-components=1", "--no-same-owner")

    return _shared("docker-py", (release, needs), make)
