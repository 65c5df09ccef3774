"""Bringing the lab up and down."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import build, cgroups, host, nodes
from .settings import CHECKOUT, HERE, NAME, NODES, OPTIONS, STATE, SUITE, TOP, LabError, say

PRODUCT = [
    "slurm_docker",
    "spank",
    "conf",
    "scripts",
    "packaging",
    "setup.cfg",
    "pyproject.toml",
    "README.md",
    "LICENSE",
]


@contextlib.contextmanager
def _locked(name=NAME):
    (TOP / "locks").mkdir(parents=True, exist_ok=True)
    descriptor = os.open(TOP / "locks" / name, os.O_RDONLY | os.O_CREAT)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _digest(paths):
    digest = hashlib.sha256()
    for top in paths:
        for path in sorted([top, *top.rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(str(path.relative_to(CHECKOUT)).encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def _stamp(name):
    path = STATE / name
    return path.read_text() if path.exists() else None


def _on_all_nodes(work):
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, NODES))


def up(images=build.IMAGES):
    """Starts the lab unless it runs, with at least these images in its nodes' Docker."""
    _start()
    add_images(images)


def add_images(names):
    """Imports those of the lab's images that the nodes' Docker has not been given yet."""

    def add(node):
        for name in names:
            mark = STATE / node / f"has-{name.replace('/', '+')}"
            if not mark.exists():
                changes = [f"--change={instruction}" for instruction in build.IMAGES[name][1]]
                with open(build.image(name), "rb") as archive:
                    nodes.admin(node, "docker", "import", *changes, "-", name, stdin=archive)
                mark.touch()

    with _locked():
        _on_all_nodes(add)


def _start():
    os.umask(0o022)
    recipe = _digest([HERE / "node", HERE / "gpu", HERE / "build.py"]) + repr((SUITE, OPTIONS))

    def current():
        return _stamp("recipe") == recipe and all(nodes.init_pid(node) for node in NODES)

    if not current():
        host.check()
        cgroups.check()
        build.everything()
    with _locked():
        if current():
            _install()
            return
        _down()
        try:
            _boot()
            _install()
            nodes.admin("node1", "/lab/node/await-idle")
        except BaseException:
            if not os.environ.get("SDOCKER_LAB_KEEP"):
                _down()
            raise
        (STATE / "recipe").write_text(recipe)


def _boot():
    say("starting node1 and node2")
    for name in ("home", "opt", "share"):
        (STATE / name).mkdir(parents=True)
    for name in ("node", "gpu"):
        shutil.copytree(HERE / name, STATE / "share" / name)
    (STATE / "share/options").mkdir()
    for name in filter(OPTIONS.get, OPTIONS):
        (STATE / "share/options" / name).touch()
    shutil.copytree(build.wheels(), STATE / "share/wheels")
    # A checkout made under a strict umask must still be readable by the lab's users.
    host.run("chmod", "-R", "a+rX", STATE / "share")
    with _locked(".cgroups"):
        cgroups.create()
    _on_all_nodes(_start_node)
    # One cable joins the nodes, and nothing joins them to the host or beyond.
    cable = ["ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", "/proc/self/fd/0"]
    with open(f"/proc/{nodes.init_pid('node2')}/ns/net") as far_end:
        nodes.admin("node1", *cable, stdin=far_end)
    _on_all_nodes(lambda node: nodes.admin(node, "/lab/node/setup", node, NODES[node]))


def _start_node(node):
    directory = STATE / node
    for name in ("upper", "work", "root", "docker"):
        (directory / name).mkdir(parents=True)
    hierarchies = ["v2"] if cgroups.is_v2() else [name or "unified" for name in cgroups.tops()]
    unshare = ["unshare", "--pid", "--fork", "--mount", "--net", "--uts", "--ipc", "--cgroup"]
    boot = ["bash", STATE / "share/node/boot", node, build.node_root(), STATE, *hierarchies]
    with open(directory / "boot.log", "w") as log:
        process = subprocess.Popen(
            nodes.in_cgroups(node, [*unshare, *boot], booted=False),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            env={"PATH": nodes.PATH},
            start_new_session=True,
        )
    with process.stdout:
        answer = process.stdout.readline().strip()
    if not answer.isdigit():
        raise LabError(f"{node} did not boot:\n{Path(log.name).read_text()}")
    cgroups.settle(node)
    (directory / "init").write_text(f"{int(answer)} {nodes.started_at(int(answer))}")


def _install():
    """Install the checkout's code, unless the nodes have it already."""
    sources = [CHECKOUT / name for name in PRODUCT]
    digest = _digest(path for path in sources if path.name not in ("README.md", "scripts"))
    if _stamp("installed") != digest:
        say("installing sdocker")
        copy = STATE / "share/source"
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        host.run("cp", "-r", *sources, copy)
        nodes.admin("node1", "/lab/node/install", "package")
        _on_all_nodes(lambda node: nodes.admin(node, "/lab/node/install", "node"))
        (STATE / "installed").write_text(digest)


def down():
    with _locked():
        _down()


def _down():
    if not STATE.exists():
        return
    deadline = time.monotonic() + 60
    # Only the lab's own processes are in its cgroups, and its mounts and links die with them.
    while pids := cgroups.pids():
        if time.monotonic() > deadline:
            raise LabError(f"these processes of the lab will not end: {sorted(pids)}")
        for pid in pids - {0}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        cgroups.thaw()
        time.sleep(0.1)
    with _locked(".cgroups"):
        cgroups.remove()
    host.run("rm", "-rf", "--one-file-system", STATE)
