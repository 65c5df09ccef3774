"""`sdocker doctor`: checks a node, and gives a fix for each finding."""

import contextlib
import glob
import grp
import os
import platform
import pwd
import re
from collections.abc import Iterator

from ..client import observe
from ..client.site import Site
from ..common.errors import SdockerError
from ..daemon import health
from ..devices import inventory
from ..plan import references
from ..slurm import conf
from ..wire import config as configuration
from ..wire import protocol
from ..wire.config import Config
from ..wire.values import Finding, Status
from . import isolation, layout

INSTALL = "run `sdocker admin install` as root"
CGROUP_PLUGINS = {
    "ProctrackType": "proctrack/cgroup",
    "TaskPlugin": "task/cgroup",
    "JobAcctGatherType": "jobacct_gather/cgroup",
}


def _config(config: Config) -> Finding:
    for mount in config.mounts.site:
        with contextlib.suppress(PermissionError):
            try:
                os.stat(mount.source)
            except (FileNotFoundError, NotADirectoryError):
                return Finding(
                    "config", "warn", f"the site mount {mount.source} doesn't exist here", "correct mounts.site"
                )
    exists = os.path.exists(configuration.PATH)
    return Finding("config", "ok", configuration.PATH if exists else "no file, so the defaults hold")


def _node(config: Config) -> Iterator[Finding]:
    is_site = os.environ.get("SDOCKER_MODE") != "direct"
    if is_site and os.path.exists(protocol.SOCKET):
        try:
            found = Site().health()
            yield Finding("mode", "ok", "site mode: sdockerd answers")
            yield from found
            return
        except SdockerError as error:
            yield Finding("mode", "fail", error.message, "systemctl restart sdockerd")
    elif is_site and any(map(os.path.exists, (layout.UNIT, layout.PACKAGED_UNIT))):
        # Also for root, whose own containers would run in direct mode.
        fix = "on a compute node: systemctl restart sdockerd; a login node needs none"
        yield Finding("mode", "fail", "sdockerd is installed, and is not running", fix)
    elif os.access(config.docker.socket, os.W_OK):
        detail = (
            "direct mode: Slurm can't count, suspend or OOM-report a container, "
            "and only users of Docker's socket can run one"
        )
        yield Finding("mode", "warn", detail, f"{INSTALL}, and start sdockerd")
    else:
        yield Finding(
            "mode",
            "fail",
            "sdockerd is not running, and you can't use Docker's socket",
            f"{INSTALL}, and start sdockerd",
        )
    if os.access(config.docker.socket, os.W_OK):
        yield from health.check(config, inventory.Cache(), not observe.task({}).filtered, direct=True)


def _kernel() -> Iterator[Finding]:
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if release < (5, 12):
        detail = f"Linux {platform.release()} lacks the mount calls of site mode"
        yield Finding("kernel", "fail", detail, "use Linux 5.12 or later")


def _setting(key: str) -> str:
    """Its last value in slurm.conf, or nothing."""
    return "".join(conf.values("slurm.conf", key)[-1:])


def _lacking_cgroup_plugins() -> list[str]:
    set_to = {key: _setting(key) for key in CGROUP_PLUGINS}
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


def _listed_plugin(own: list[str], has_pyxis: bool) -> Finding:
    """`own` is the words of its line in plugstack.conf."""
    try:
        with open(own[1], "rb") as file:
            built, running = layout.plugin_release(file.read()), conf.release()
    except OSError as error:
        return Finding("plugin", "fail", f"can't read {own[1]}: {error.strerror}", INSTALL)
    if running and built != running:
        return Finding("plugin", "fail", f"it was built for Slurm {built}, and this is {running}", f"{INSTALL} again")
    prefix = next((word[7:] for word in own if word.startswith("prefix=")), "container")
    if prefix == "container" and has_pyxis:
        return Finding("plugin", "fail", "pyxis takes the same options", "sdocker admin install --option-prefix docker")
    return Finding("plugin", "ok", f"built for Slurm {built}; gives --{prefix}-image")


def _plugin(directory: str) -> Finding:
    name = _setting("PlugStackConfig") or "plugstack.conf"
    lines = list(_plugstack_lines(os.path.join(directory, name)))
    own = next((words for words in lines if "sdocker" in os.path.basename(words[1])), None)
    if own is None:
        fix = f"{INSTALL}, and add the line that it prints on the controller" if conf.is_copy(directory) else INSTALL
        return Finding("plugin", "warn", f"{name} doesn't load the plugin, so there is no --container-image", fix)
    return _listed_plugin(own, has_pyxis=any("pyxis" in words[1] for words in lines))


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
            yield Finding(
                key.lower(),
                "warn",
                f"Slurm doesn't run {hook}",
                f"add {key}={hook} to slurm.conf, or call it from yours",
            )
        elif not os.access(hook, os.X_OK):
            yield Finding(key.lower(), "fail", f"{hook} is missing or not executable, which drains the node", INSTALL)
        else:
            yield Finding(key.lower(), "ok", f"Slurm runs {hook}")


def _docker_group(config: Config) -> Iterator[Finding]:
    try:
        status = os.stat(config.docker.socket)
        group = grp.getgrgid(status.st_gid)
    except (OSError, KeyError):
        return
    members = {*group.gr_mem, *(user.pw_name for user in pwd.getpwall() if user.pw_gid == group.gr_gid)} - {"root"}
    if status.st_mode & 0o002:
        yield Finding(
            "docker-group",
            "fail",
            "everyone may use Docker's socket, and so is root",
            f"chmod 660 {config.docker.socket}",
        )
    elif members:
        detail = f"as good as root, through the group {group.gr_name}: {', '.join(sorted(members))}"
        yield Finding(
            "docker-group", "warn", detail, f"in site mode they don't need it: gpasswd -d USER {group.gr_name}"
        )
    else:
        yield Finding("docker-group", "ok", "only root may use Docker's socket")


def option_prefix() -> str:
    name = _setting("PlugStackConfig") or "plugstack.conf"
    lines = (words for words in _plugstack_lines(os.path.join(conf.directory() or "/", name)) if "sdocker" in words[1])
    return next((word[7:] for words in lines for word in words if word.startswith("prefix=")), "container")


def examine() -> Iterator[Finding]:
    config = Config()
    try:
        config = references.checked(configuration.read())
    except SdockerError as error:
        # sdockerd refuses every request now, which would only repeat this.
        yield Finding("config", "fail", error.message, error.hint)
    else:
        yield _config(config)
        yield from _node(config)
    if directory := conf.directory():
        yield from _kernel()
        lacking = _lacking_cgroup_plugins()
        yield _cgroups(lacking)
        yield from _devices(lacking)
        yield _plugin(directory)
        yield from _hooks(directory)
    else:
        yield Finding(
            "slurm", "fail", "no slurm.conf was found", "run this on a node of the cluster, or set SLURM_CONF"
        )
    yield from _docker_group(config)
    yield isolation.check()
