import os
import shlex

import pytest
from hypothesis import settings
from lab.settings import CACHE

from slurm_docker.images import squashfs

# The same examples on every run, and no time limits.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(params=["host", "node"])
def squashfs_programs(request, tmp_path_factory, monkeypatch):
    """Runs a test with this machine's programs, and with the squashfs-tools of the lab's nodes, which may be newer."""
    if request.param == "node":
        loader = next(CACHE.glob("node-*/usr/lib/*-linux-gnu/ld-linux-*"), None)
        if loader is None:
            pytest.skip("the lab has not built its nodes yet")
        directory = tmp_path_factory.mktemp("programs")
        for name in ("mksquashfs", "unsquashfs"):
            words = [loader, "--library-path", loader.parent, loader.parents[2] / "bin" / name]
            (directory / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
            (directory / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    squashfs.toolset.cache_clear()
    yield
    squashfs.toolset.cache_clear()
