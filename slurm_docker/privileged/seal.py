"""For the named containers that release 0.1 started, whose files only Docker's commit can keep."""

import contextlib
import logging
import os

from ..common import mountinfo
from . import syscalls
from .process import Process

log = logging.getLogger(__name__)


def seal(shim: Process) -> bool:
    """Ends all change to a container's files. Returns whether that worked.

    Docker's commit reads them as root by their paths on the host, and would follow a link that the user put in at
    the right moment. A descriptor that was passed out of the container can do that even after its end.
    """
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, root := os.open(f"/proc/{shim.pid}/root", os.O_PATH))
            top = next(entry for entry in mountinfo.read(shim.pid) if entry.point == "/")
            shim.confirm()
            # With other storage drivers, the file system is all of Docker's.
            if is_own := (top.kind, top.root) == ("overlay", "/"):
                syscalls.make_file_system_read_only(root)
            return is_own
    except (OSError, StopIteration) as error:
        log.warning("can't seal the files of the container with process %s: %r", shim.pid, error)
        return False
