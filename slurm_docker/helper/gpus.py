"""Publishes the node's GPUs. Inside a job, the device filter hides the other jobs' from NVML."""

import glob
import os
import time

from ..common.files import write_file
from ..devices import published
from ..wire import site
from ..wire.config import Config
from . import directories, users


def publish(config: Config) -> None:
    """NVML runs in a fork that is not root, with the groups that a site may have given the GPUs' files."""
    seconds = config.gpus.nvml_timeout_seconds
    asked = time.monotonic()

    def describe() -> bytes:
        users.become_worker(sorted({os.stat(path).st_gid for path in glob.glob("/dev/nvidia*")} - {0}))
        if published.current():
            return b""
        # Those who queued behind a query that hung don't each wait as long again.
        return published.describe(max(1, round(asked + seconds - time.monotonic())))

    with open(directories.lock(site.INVENTORY), "rb"):
        if text := users.in_fork(describe):
            write_file(site.INVENTORY, text, 0o644)
