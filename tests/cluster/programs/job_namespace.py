"""`job_namespace.py PID COMMAND...`, as root: runs it as user1 in that task's cgroups, as namespace/linux would.

That plugin of Slurm 25.11 makes a user namespace of root's, with every id as on the node, and a mount and a pid
namespace in it.
"""

import ctypes
import os
import sys
from pathlib import Path

NEW_USERS = 0x10000000

for line in Path(f"/proc/{sys.argv[1]}/cgroup").read_text().splitlines():
    _, controllers, path = line.split(":", 2)
    if "/step_" in path:
        Path(f"/sys/fs/cgroup/{controllers}{path}/cgroup.procs").write_text("0")
made, mapped = os.pipe(), os.pipe()
if child := os.fork():
    os.read(made[0], 1)
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{child}/{name}").write_text("0 0 4294967295")
    os.write(mapped[1], b" ")
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
assert ctypes.CDLL(None).unshare(NEW_USERS) == 0
os.write(made[1], b" ")
os.read(mapped[0], 1)
as_user = ["setpriv", "--reuid=2001", "--regid=2001", "--init-groups", "env", "HOME=/home/user1"]
os.execvp("unshare", ["unshare", "--mount", "--pid", "--fork", "--mount-proc", *as_user, *sys.argv[2:]])
