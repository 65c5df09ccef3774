"""What is left on the nodes, and waiting until no job has anything there."""

import contextlib
import os
import re
from pathlib import Path

from . import cgroups, nodes
from .driving import until
from .settings import NODES


def _listing(node, directory):
    path = nodes.path(node, directory)
    return [f"{node}:{directory}/{name}" for name in os.listdir(path)] if path.exists() else []


def containers(node="node1"):
    """The names of Docker's containers, which only direct mode and the controls make."""
    return sorted(nodes.admin(node, "docker", "ps", "--all", "--format={{.Names}}").split())


def only_container():
    (name,) = until(lambda: len(found := containers()) == 1 and found, lambda: f"one of {containers()} to be left")
    return name


def processes(node="node1"):
    """The command lines of the keepers, their FUSE servers, and all that the shim runs as."""
    found = []
    for path in nodes.path(node, "/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = path.read_bytes().decode(errors="replace").replace("\0", " ")
            if re.match(
                r"sdocker-(keeper|worker)|sdocker (client|init)|\S*(sdocker-shim|squashfuse(_ll)?|slirp4netns|pasta) ",
                words,
            ):
                found.append(f"{node}: {words}")
    return found


def leftovers():
    """Containers, processes, state, files, mounts and cgroups."""
    found = []
    for node in NODES:
        for directory in (
            "/var/lib/docker/containers",
            "/run/sdocker/jobs",
            "/run/sdocker/keepers",
            "/var/cache/sdocker/jobs",
        ):
            found += _listing(node, directory)
        found += processes(node)
        found += [entry for entry in _listing(node, "/var/lib/docker/volumes") if len(entry.rpartition("/")[2]) == 64]
        mounts = Path(f"/proc/{nodes.init_pid(node)}/mountinfo").read_text().splitlines()
        found += [
            line
            for line in mounts
            if re.match(r"/(var/lib/docker/|var/(cache|tmp)/sdocker.|run/sdocker)", line.split()[4])
        ]
    for hierarchy, top in cgroups.tops().items():
        # Slurm 24.11 leaves an empty step_extern in the v1 freezer after about 1 in 25 jobs of plain `srun true`.
        slurms = r"step_(?!extern)\w+" if hierarchy == "freezer" else r"job_\d+|s[0-9A-Z]{13}"
        found += [path for path, _, _ in os.walk(top) if re.search(rf"/({slurms}|[0-9a-f]{{64}})$", path)]
    return found


def _ends_of_logs():
    """The lab, and its logs with it, may be gone by the time that someone reads the failure."""
    paths = [nodes.path(node, f"/var/log/lab/{name}.log") for node in NODES for name in ("slurmd", "sdockerd")]
    return "".join(f"\n{path}:\n{path.read_text(errors='replace')[-3000:]}" for path in paths if path.exists())


def settle():
    """Waits until nothing is left of any job, and checks that no node was drained."""
    until(lambda: not leftovers(), lambda: f"these to go: {leftovers()}")
    reasons = nodes.admin("node1", "sinfo", "--noheader", "--list-reasons", "--format=%N: %E")
    assert not reasons, f"drained: {reasons}{_ends_of_logs()}"


def await_sweep():
    """Waits until sdockerd has dropped its notes of keepers. That can take two seconds, so `settle` doesn't."""

    def notes():
        return [note for node in NODES for note in _listing(node, "/run/sdocker/private/notes")]

    until(lambda: not notes(), lambda: f"these to go: {notes()}")


def private_tags(node="node1"):
    """Docker's tags for what sdocker keeps for single users."""
    tags = nodes.admin(node, "docker", "images", "--format={{.Repository}}:{{.Tag}}").split()
    return [tag for tag in tags if re.match(r"sdocker\.invalid/\d", tag)]
