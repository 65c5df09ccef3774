"""Pins that only one keeper at a time can have: on a kept container, and on a volume of Compose's.

The text of such a pin is the node, the run of the job, and the keeper's pid. That of any other is only the node.
"""

import contextlib
import os
import random
import time

from ..images import lasting, pins
from . import processes

ATTEMPTS = 3


class Taken(Exception):
    def __init__(self, by: lasting.Pin) -> None:
        self.by = by


def _is_alive(pid: str) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return processes.fields(f"/proc/{pid}")[0] != b"Z"
    return False


def _is_this_jobs(other: lasting.Pin) -> bool:
    return os.path.basename(other.path).startswith(f"{pins.own_job()}.")


def _is_left_over(other: lasting.Pin, own_text: str) -> bool:
    """Whether one of this job's is from before the job was requeued, or from a keeper that has died."""
    node, run, keeper = other.text.split()
    own_node, own_run, _ = own_text.split()
    # A job has several keepers on a node if its tasks have different groups.
    return run != own_run or (node == own_node and not _is_alive(keeper))


def _rivals(found: list[lasting.Pin], own_text: str, is_shared_in_keeper: bool) -> list[lasting.Pin]:
    rivals = []
    for other in found:
        if len(other.text.split()) != 3:
            continue
        if _is_this_jobs(other) and _is_left_over(other, own_text):
            lasting.unpin(other.path)
        elif not (is_shared_in_keeper and _is_this_jobs(other) and other.text == own_text):
            rivals.append(other)
    return rivals


def pin(directory: str, container: str, run: int, is_shared_in_keeper: bool) -> str:
    """Returns the pin's path, or raises Taken. Slurm is asked only if another's pin is in the way."""
    text = f"{os.uname().nodename} {run} {os.getpid()}"
    for _ in range(ATTEMPTS):
        # Looking first keeps a pin that has to go again out of the holder's way.
        rivals = _rivals(lasting.all_pins(directory), text, is_shared_in_keeper)
        if rivals:
            rivals = _rivals(lasting.users(directory), text, is_shared_in_keeper)
        if not rivals:
            # Each makes its pin before it looks again, so two that come at once can't both go on.
            own = lasting.pin(directory, container, text)
            others = [each for each in lasting.all_pins(directory) if each.path != own]
            rivals = _rivals(others, text, is_shared_in_keeper)
            if not rivals:
                return own
            lasting.unpin(own)
        time.sleep(random.uniform(0, 0.2))
    raise Taken(rivals[0])
