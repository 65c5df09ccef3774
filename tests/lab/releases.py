"""The released sdocker beside the checkout's, for tests of an upgrade."""

import contextlib
import re
import shutil
import subprocess

from . import build, driving, host, nodes
from .settings import CHECKOUT, STATE, SUITE

RELEASED = "b431a96"
# Release 0.2, the first with stores.
WITH_STORES = "46762e0"
# The lab runs as root, whoever owns the checkout.
GIT = ("git", "-c", "safe.directory=*", "-C", str(CHECKOUT))
PIP = "/opt/sdocker/bin/pip"
OFFLINE = ("--quiet", "--no-index", "--no-deps")


def is_available():
    return (
        bool(shutil.which("git"))
        and not subprocess.run([*GIT, "cat-file", "-e", RELEASED], capture_output=True).returncode
    )


def full_policy():
    """The release's policy file, with every key set."""
    return re.sub(r"(?m)^#(?=\w+ = )", "", host.run(*GIT, "show", f"{RELEASED}:conf/config.toml"))


def _build_wheel(path):
    """In a tree of its own, as pip would mix in what another release left in `build`."""
    tree = STATE / "share/released-source"
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir()
    host.run(*GIT, "archive", f"--output={tree}/source.tar", RELEASED)
    host.run("tar", "-xf", tree / "source.tar", "-C", tree)
    inside = f"/lab/{tree.name}"
    nodes.admin("node1", PIP, "wheel", *OFFLINE, "--no-build-isolation", f"--wheel-dir={inside}/dist", inside)
    shutil.copytree(tree / "dist", path)
    shutil.rmtree(tree)


def _wheel():
    """The release's wheel, as the nodes see it."""
    (wheel,) = build.cached("released", (RELEASED, SUITE), _build_wheel).iterdir()
    shutil.copy(wheel, STATE / "share")
    return f"/lab/{wheel.name}"


def pip_install_checkout():
    nodes.admin("node1", "/lab/node/install", "package")


def activate():
    """What an admin does after `pip install`."""
    nodes.admin("node1", "/opt/sdocker/bin/sdocker", "admin", "install")
    driving.service("restart", "sdockerd")


@contextlib.contextmanager
def installed():
    """node1 on the release, and afterwards on the checkout's code. The nodes share the package, so leave node2 idle."""
    wheel = _wheel()
    # Without its stamp, `scripts/lab up` repairs a lab whose test was killed.
    stamp = STATE / "installed"
    digest = stamp.read_text()
    stamp.unlink()
    try:
        nodes.admin("node1", PIP, "install", *OFFLINE, "--force-reinstall", wheel)
        activate()
        yield
    finally:
        try:
            driving.cancel_jobs()
        finally:
            if "/lab/source" not in nodes.admin("node1", PIP, "freeze"):
                pip_install_checkout()
            activate()
            driving.service("restart", "sdockerd", node="node2")
            stamp.write_text(digest)


def client():
    """The command for a user's own copy of the release."""
    directory = f"released-{RELEASED}"
    if not (STATE / "share" / directory).exists():
        nodes.admin("node1", PIP, "install", *OFFLINE, f"--target=/lab/{directory}", _wheel())
    return f"env PYTHONPATH=/lab/{directory} /lab/{directory}/bin/sdocker"
