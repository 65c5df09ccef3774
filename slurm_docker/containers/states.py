"""The states of a container, and the changes between them. Only lifecycle.py makes a change.

starting   A task has claimed a sandbox. No user's code has run in it.
running    It has its root and its mounts, and takes tasks.
kept       It has ended, and the next step of that name can start with its files.
exited     It has ended, and Docker still has it: for its log, or until a removal succeeds.
removed    Docker no longer has it. Its record remains, for `ps -a` and `wait`.
forgotten  Nothing is left of it.
unknown    Its record can't be read, so it is left alone until its job ends.
"""

from ..wire.container_record import State

CHANGES: dict[State, tuple[State, ...]] = {
    # It changes to itself to note the shim's process, if Docker had yet to start that.
    "starting": ("starting", "running", "exited"),
    "running": ("kept", "exited"),
    "kept": ("forgotten",),
    "exited": ("removed", "forgotten"),
    "removed": ("forgotten",),
    "unknown": ("forgotten",),
    "forgotten": (),
}
ENDED: tuple[State, ...] = ("kept", "exited", "removed")
# In these it needs its image and its changes.
WITH_FILES: tuple[State, ...] = ("starting", "running", "kept")
