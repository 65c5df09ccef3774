"""What the lab needs from the machine it runs on."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from .settings import TOP, LabError, say

# The path that shows a Debian package is there.
PACKAGES = {
    "mmdebstrap": "mmdebstrap",
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "tar2sqfs": "squashfs-tools-ng",
    "/usr/share/keyrings/debian-archive-keyring.gpg": "debian-archive-keyring",
}


def run(*argv, **options):
    """Run a command quietly; its output is shown only if it fails."""
    done = subprocess.run(
        [str(word) for word in argv],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        stdin=options.pop("stdin", subprocess.DEVNULL),
        text=True,
        errors="replace",
        **options,
    )
    if done.returncode:
        command = " ".join(str(word) for word in argv)
        raise LabError(f"`...{command[-160:]}` failed:\n{done.stdout[-3000:]}")
    return done.stdout


def check(more=None):
    """Install what is missing, or name it."""
    release = tuple(int(part) for part in platform.release().split("-")[0].split(".")[:2])
    if platform.system() != "Linux" or release < (5, 12):
        raise LabError(f"the lab needs Linux 5.12 or later; this is {platform.system()} {platform.release()}")
    wanted = PACKAGES | (more or {})
    missing = {package for path, package in wanted.items() if not (shutil.which(path) or Path(path).exists())}
    if subprocess.run([sys.executable, "-c", "import ensurepip"], stderr=subprocess.DEVNULL).returncode:
        missing.add("python3-venv")
    if missing:
        _install(sorted(missing))
    try:
        run("unshare", "--mount", "--net", "--pid", "--cgroup", "--fork", "true")
    except LabError as error:
        raise LabError(f"this machine allows no new namespaces (an unprivileged container?): {error}") from None
    TOP.mkdir(parents=True, exist_ok=True)
    kind = run("stat", "--file-system", "--format=%T", TOP).strip()
    if kind in ("overlayfs", "nfs"):
        raise LabError(f"{TOP} is on {kind}, which can't hold overlays; set SDOCKER_LAB_DIR to a local disk")


def _install(packages):
    if not shutil.which("apt-get"):
        raise LabError(f"the lab needs these packages: {', '.join(packages)}")
    say(f"installing {', '.join(packages)}")
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    run("apt-get", "update", env=env)
    run("apt-get", "install", "--yes", "--no-install-recommends", *packages, env=env)
