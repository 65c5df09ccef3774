"""The states of a container, and the changes between them. Only lifecycle.py makes a change.

waiting    A spare: Docker has been asked for its sandbox, and it is nobody's yet.
starting   A task has claimed it. No user's code has run in it.
running    It has its mounts, and takes tasks.
sealed     Its files are read-only for good, so that Docker may read them. It takes no more tasks.
kept       It has ended, and the next step of that name can start with its files.
exited     It has ended, and Docker still has it: for its log, or until a removal succeeds.
removed    Docker no longer has it. Its record remains, for `ps -a` and `wait`.
forgotten  Nothing is left of it.
unknown    Its record can't be read, so it is left alone until its job ends.
"""

from ..wire.container_record import State

CHANGES: dict[State, tuple[State, ...]] = {
    # These two change to themselves to note the shim's process, once Docker has started that.
    "waiting": ("waiting", "starting", "exited"),
    "starting": ("starting", "running", "exited"),
    "running": ("sealed", "exited"),
    "sealed": ("kept", "exited"),
    "kept": ("forgotten",),
    "exited": ("removed", "forgotten"),
    "removed": ("forgotten",),
    "unknown": ("forgotten",),
    "forgotten": (),
}
# No task has been let in, so no user knows of it.
UNUSED: tuple[State, ...] = ("waiting", "starting")
LIVE: tuple[State, ...] = ("running", "sealed")
ENDED: tuple[State, ...] = ("kept", "exited", "removed")
