"""Gives a task's connection to a helper that speaks for it, so that the task need not start Python."""

import os
import socket
import sys

from ..common.errors import SdockerError
from ..privileged.process import files_to_join
from ..wire import helpers as jobs
from ..wire.protocol import Delegate
from ..wire.values import Identity
from .context import Context

# The helper enters only the task's mount namespace.
SHARED_NAMESPACES = ("user", "pid", "net", "uts", "cgroup")


def _is_possible(context: Context, request: Delegate) -> bool:
    # Another installation may be of another release, which would read the command line otherwise.
    is_ours = request.programs == os.path.dirname(os.path.realpath(sys.argv[0]))
    # AFS goes by tokens that belong to the task.
    has_afs = any(map(os.path.exists, ("/proc/fs/afs", "/proc/fs/openafs")))
    is_plain = all(map(context.peer.process.shares_namespace, SHARED_NAMESPACES))
    return context.config.tasks.delegate and is_ours and not has_afs and is_plain and bool(context.place)


def hand_over(context: Context, request: Delegate) -> socket.socket:
    """Returns the helper's connection. On any refusal the task does the work itself."""
    if not _is_possible(context, request):
        raise SdockerError("this task has to read its own command line")
    peer, task = context.peer, context.connection.socket.fileno()
    with context.node.delegates.one() as helper, open(peer.process.mount_namespace(), "rb") as namespace:
        user = Identity(peer.uid, peer.gid, peer.groups, "", "")
        caller = jobs.Caller(user, namespace.fileno(), peer.process.hard_limits())
        job = jobs.ActForTask(caller, task, files_to_join(context.membership), peer.process.read("cgroup"))
        helper.give(job, [caller.mount_namespace, task])
        return helper.let_go()
