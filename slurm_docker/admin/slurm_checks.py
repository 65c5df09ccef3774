"""The doctor's checks of Slurm's configuration."""

import contextlib
import glob
import os
import re
import subprocess
from collections.abc import Iterator

from ..slurm import conf
from ..wire.values import Finding, Status
from . import layout

INSTALL = "run `sdocker admin install` as root"
CGROUP_PLUGINS = {
    "ProctrackType": "proctrack/cgroup",
    "TaskPlugin": "task/cgroup",
    "JobAcctGatherType": "jobacct_gather/cgroup",
}


def _lacking_cgroup_plugins() -> list[str]:
    set_to = {key: conf.value("slurm.conf", key) for key in CGROUP_PLUGINS}
    set_to["ProctrackType"] = set_to["ProctrackType"] or "cgroup"
    return [key for key in CGROUP_PLUGINS if "cgroup" not in set_to[key]]


def _cgroups(lacking: list[str]) -> Finding:
    lines = [f"{key}={CGROUP_PLUGINS[key]} in slurm.conf" for key in lacking]
    for key in ("ConstrainCores", "ConstrainRAMSpace"):
        if not conf.is_on("cgroup.conf", key):
            lines.append(f"{key}=yes in cgroup.conf")
    version = "v2" if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else "v1"
    if not lines:
        return Finding("cgroups", "ok", f"Slurm tracks, limits and counts tasks with cgroup {version}")
    status: Status = "fail" if "ProctrackType" in lacking else "warn"
    detail = f"Slurm doesn't track, limit and count tasks fully with cgroup {version}"
    return Finding("cgroups", status, detail, f"set {', '.join(lines)}")


def _devices(lacking: list[str]) -> Iterator[Finding]:
    if conf.is_on("cgroup.conf", "ConstrainDevices") and "TaskPlugin" not in lacking:
        yield Finding("devices", "ok", "ConstrainDevices keeps jobs from each other's GPUs")
    elif glob.glob("/dev/nvidia[0-9]*"):
        detail = "ConstrainDevices is off: containers get the right GPUs, but any job can open the others"
        yield Finding("devices", "warn", detail, "set ConstrainDevices=yes in cgroup.conf, with TaskPlugin=task/cgroup")


def _plugstack_lines(path: str, depth: int = 0) -> Iterator[list[str]]:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        for words in (line.partition("#")[0].split() for line in file):
            if words[:1] == ["include"] and depth < 8:
                for included in sorted(glob.glob(os.path.join(os.path.dirname(path), *words[1:2]))):
                    yield from _plugstack_lines(included, depth + 1)
            elif len(words) > 1:
                yield words


def _plugstack() -> list[list[str]]:
    name = conf.value("slurm.conf", "PlugStackConfig") or "plugstack.conf"
    return [*_plugstack_lines(os.path.join(conf.directory() or "/", name))]


def _own_line() -> list[str]:
    return next((words for words in _plugstack() if "sdocker" in os.path.basename(words[1])), [])


def option_prefix() -> str:
    return next((word.removeprefix("prefix=") for word in _own_line() if word.startswith("prefix=")), "container")


def _plugin(directory: str) -> Finding:
    line = _own_line()
    if not line:
        fix = f"{INSTALL}, and add the line that it prints on the controller" if conf.is_copy(directory) else INSTALL
        return Finding("plugin", "warn", "Slurm doesn't load the plugin, so srun has no --container-image", fix)
    try:
        with open(line[1], "rb") as file:
            built = layout.plugin_release(file.read())
    except OSError as error:
        return Finding("plugin", "fail", f"can't read {line[1]}: {error.strerror}", INSTALL)
    running = conf.release()
    if running and built != running:
        return Finding("plugin", "fail", f"it was built for Slurm {built}, and this is {running}", f"{INSTALL} again")
    if option_prefix() == "container" and any("pyxis" in words[1] for words in _plugstack()):
        return Finding("plugin", "fail", "pyxis takes the same options", "sdocker admin install --option-prefix docker")
    return Finding("plugin", "ok", f"built for Slurm {built}; gives --{option_prefix()}-image")


def _calls(script: str, hook: str) -> bool:
    if os.path.realpath(script) == os.path.realpath(hook):
        return True
    with contextlib.suppress(OSError), open(script, errors="replace") as file:
        return any(hook in line.partition("#")[0] for line in file)
    return False


def _hooks(directory: str) -> Iterator[Finding]:
    for key, hook in layout.HOOKS.items():
        scripts = [
            path
            for value in conf.values("slurm.conf", key)
            for path in glob.glob(os.path.join(directory, value)) or [value]
        ]
        if not any(_calls(script, hook) for script in scripts):
            fix = f"add {key}={hook} to slurm.conf, or call it from yours"
            yield Finding(key.lower(), "warn", f"Slurm doesn't run {hook}", fix)
        elif not os.access(hook, os.X_OK):
            yield Finding(key.lower(), "fail", f"{hook} is missing or not executable, which drains the node", INSTALL)
        else:
            yield Finding(key.lower(), "ok", f"Slurm runs {hook}")


def _mpi() -> Finding:
    try:
        done = subprocess.run(["srun", "--mpi=list"], capture_output=True, text=True, env=conf.environment())
    except OSError as error:
        return Finding("mpi", "skip", f"can't run srun: {error.strerror}", "put Slurm's commands on your PATH")
    kinds = sorted({*re.findall(r"\b(pmix|pmi2)\b", done.stdout + done.stderr)})
    if "pmix" in kinds:
        return Finding("mpi", "ok", f"srun can start ranks with --mpi={' or --mpi='.join(kinds)}")
    detail = "srun lists no --mpi=pmix, so start Open MPI's ranks with `sdocker launch`"
    return Finding("mpi", "warn", detail, "install Slurm's PMIx plugin, or build Slurm --with-pmix")


def examine(with_hooks: bool) -> Iterator[Finding]:
    directory = conf.directory()
    if not directory:
        fix = "run this on a node of the cluster, or set SLURM_CONF"
        yield Finding("slurm", "fail", "no slurm.conf was found", fix)
        return
    lacking = _lacking_cgroup_plugins()
    yield _cgroups(lacking)
    yield from _devices(lacking)
    yield _mpi()
    yield _plugin(directory)
    if with_hooks:
        yield from _hooks(directory)
