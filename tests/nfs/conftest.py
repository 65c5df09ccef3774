"""The virtual machine exports directories to itself, and mounts each twice with separate caches."""

import contextlib
import subprocess
from pathlib import Path

import pytest


@contextlib.contextmanager
def exported(name, export_options, mount_options):
    directory = Path("/srv", name)
    directory.mkdir()
    directory.chmod(0o1777)
    subprocess.run(["systemctl", "start", "nfs-server"], check=True)
    subprocess.run(["exportfs", "-o", f"rw,no_subtree_check,{export_options}", f"127.0.0.1:{directory}"], check=True)
    points = [Path("/mnt", name, "one"), Path("/mnt", name, "two")]
    for point in points:
        point.mkdir(parents=True)
        options = f"vers=3,nosharecache,nolock,{mount_options}"
        subprocess.run(["mount", "-t", "nfs", "-o", options, f"127.0.0.1:{directory}", point], check=True)
    yield points
    subprocess.run(["umount", "--lazy", *points], check=True)


@pytest.fixture(scope="module")
def mounts():
    # With a fixed time, what a client has cached doesn't depend on the machine's speed.
    with exported("shared", "no_root_squash", "actimeo=600") as points:
        yield points


@pytest.fixture(scope="module")
def homes():
    with exported("homes", "root_squash", "nosuid,nodev") as points:
        yield points
