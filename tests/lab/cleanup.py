"""What is left on the nodes, and waiting until no job has anything there."""

import contextlib
import json
import os
import re
from pathlib import Path

from . import cgroups, nodes
from .driving import until
from .settings import NODES


def _listing(node, directory):
    path = nodes.path(node, directory)
    return [f"{node}:{directory}/{name}" for name in os.listdir(path)] if path.exists() else []


def standing(node="node1"):
    """The names, by their IDs, of the containers that an idle node has: blank sandboxes, and those that hold images."""
    found = {}
    data = json.loads(nodes.path(node, "/etc/docker/daemon.json").read_text()).get("data-root", "/var/lib/docker")
    for path in nodes.path(node, f"{data}/containers").glob("*/config.v2.json"):
        with contextlib.suppress(OSError, ValueError):
            container = json.loads(path.read_text())
            name, status = container["Name"][1:], nodes.path(node, f"/proc/{container['State']['Pid']}/status")
            is_blank = name.startswith("sdocker-0-") and "CapEff:\t0000000000000000" not in status.read_text()
            if container["State"]["Running"] and (is_blank or name.startswith("sdocker-hold-")):
                found[container["ID"]] = name
    return found


def await_full_pool(node="node1"):
    """For a test that ends dockerd. Killed halfway through a create, Docker leaves a directory that it never lists."""

    def is_full():
        directories = nodes.path(node, "/var/lib/docker/containers").iterdir()
        return (
            sum(name.startswith("sdocker-0-") for name in standing(node).values()) == 4
            and all((each / "config.v2.json").exists() for each in directories)
            and not nodes.admin(node, "docker", "ps", "--quiet", "--filter=status=created").strip()
        )

    until(is_full, "the sandboxes and the holds to start")


def containers(node="node1"):
    """Docker's names for those that are or were some job's."""
    listed = nodes.admin(node, "docker", "ps", "--all", "--format={{.Names}} {{.State}}").splitlines()
    names = [line.split()[0] for line in listed if not re.match(r"sdocker-(0|hold)-.* created", line)]
    return sorted({*names} - {*standing(node).values()})


def only_container():
    """The name of the one that a task is in. For a moment, an outdated sandbox or a probe may be listed beside it."""
    (name,) = until(lambda: len(found := containers()) == 1 and found, lambda: f"one of {containers()} to be left")
    return name


def _marks(node):
    """What the paths of the standing containers' directories, mounts and cgroups have in them."""
    ids = [*standing(node)]
    layers = [nodes.path(node, f"/var/lib/docker/image/overlay2/layerdb/mounts/{each}/mount-id") for each in ids]
    with contextlib.suppress(FileNotFoundError):
        ids += [path.read_text() for path in layers]
    return ids


def leftovers():
    """Containers, volumes, state, files, mounts and cgroups."""
    found = []
    for node in NODES:
        for directory in (
            "/var/lib/docker/containers",
            "/var/lib/docker/sdocker/containers",
            "/var/lib/docker/sdocker/unpacked",
            "/var/lib/sdocker/containers",
            "/var/lib/sdocker/calls",
            "/run/sdocker/jobs",
            "/run/sdocker/ended",
            "/run/sdocker/exec",
            "/run/sdocker/cgroups",
            "/run/sdocker/engines",
            "/var/cache/sdocker/engines",
        ):
            found += _listing(node, directory)
        found += [entry for entry in _listing(node, "/var/lib/docker/volumes") if len(entry.rpartition("/")[2]) == 64]
        mounts = Path(f"/proc/{nodes.init_pid(node)}/mountinfo").read_text().splitlines()
        found += [line for line in mounts if re.search(r" /(var/lib/docker/\S|var/lib/sdocker|run/sdocker)", line)]
    for hierarchy, top in cgroups.tops().items():
        # Slurm 24.11 leaves an empty step_extern in the v1 freezer after about 1 in 25 jobs of plain `srun true`.
        slurms = r"step_(?!extern)\w+" if hierarchy == "freezer" else r"job_\d+|s[0-9A-Z]{13}"
        found += [path for path, _, _ in os.walk(top) if re.search(rf"/({slurms}|[0-9a-f]{{64}})$", path)]
    marks = [mark for node in NODES for mark in _marks(node)]
    return [entry for entry in found if not any(mark in entry for mark in marks)]


def _ends_of_logs():
    """The lab, and its logs with it, may be gone by the time that someone reads the failure."""
    paths = [nodes.path(node, f"/var/log/lab/{name}.log") for node in NODES for name in ("slurmd", "sdockerd")]
    return "".join(f"\n{path}:\n{path.read_text(errors='replace')[-3000:]}" for path in paths if path.exists())


def settle():
    """Waits until nothing is left of any job, and checks that no node was drained."""
    until(lambda: not leftovers(), lambda: f"these to go: {leftovers()}")
    reasons = nodes.admin("node1", "sinfo", "--noheader", "--list-reasons", "--format=%N: %E")
    assert not reasons, f"drained: {reasons}{_ends_of_logs()}"


def private_tags(node="node1"):
    """Docker's tags for what sdocker keeps for single users."""
    tags = nodes.admin(node, "docker", "images", "--format={{.Repository}}:{{.Tag}}").split()
    return [tag for tag in tags if re.match(r"sdocker\.invalid/\d", tag)]
