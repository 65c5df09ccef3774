"""`sdocker doctor`: checks a node as the user who runs it, and gives a fix for each finding."""

import contextlib
import grp
import os
import pwd
from collections.abc import Iterator

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..direct.api import QUICK_SECONDS, Docker
from ..plan import references
from ..wire import config as configuration
from ..wire import sdockerd
from ..wire.config import Config
from ..wire.site import CheckPolicy
from ..wire.values import Finding
from . import device_checks, isolation, layout, slurm_checks, user_checks


def _config(config: Config) -> Finding:
    for mount in config.mounts.site:
        with contextlib.suppress(PermissionError):
            try:
                os.stat(mount.source)
            except (FileNotFoundError, NotADirectoryError):
                detail = f"the site mount {mount.source} doesn't exist here"
                return Finding("config", "warn", detail, "correct mounts.site")
    exists = os.path.exists(configuration.PATH)
    return Finding("config", "ok", configuration.PATH if exists else "no file, so the defaults hold")


def _has_unit() -> bool:
    return os.path.exists(layout.UNIT) or os.path.exists(layout.PACKAGED_UNIT)


def _mode(is_direct: bool) -> Finding:
    if is_direct:
        detail = "direct mode: Docker runs the image, so Slurm can't count, suspend or OOM-report a container"
        return Finding("mode", "warn", detail, "unset SDOCKER_MODE, and allow user namespaces")
    if sdockerd.is_installed():
        try:
            sdockerd.ask(CheckPolicy())
        except SdockerError as error:
            return Finding("mode", "fail", error.message, error.hint)
        return Finding("mode", "ok", "site mode: sdockerd answers")
    if _has_unit():
        fix = "on a compute node: systemctl enable --now sdockerd; a login node needs none"
        return Finding("mode", "warn", "user mode: sdockerd is installed, and has not been started", fix)
    return Finding("mode", "ok", "user mode: there is no sdockerd, and your jobs need none")


def _docker(config: Config, is_direct: bool) -> Iterator[Finding]:
    if not is_direct and not os.access(config.docker.socket, os.W_OK):
        yield Finding("docker", "ok", "you have no access to a Docker here, and need none")
        return
    try:
        info = Docker(replace(config.docker, timeout_seconds=QUICK_SECONDS)).info
    except SdockerError as error:
        yield Finding("docker", "fail" if is_direct else "warn", error.message, error.hint)
        return
    yield Finding("docker", "ok", f"Docker {info['ServerVersion']}, with the {info['CgroupDriver']} cgroup driver")
    runtime = config.docker.runtime
    if is_direct and (runtime not in info["Runtimes"] or "nvidia" in runtime):
        yield Finding("runtime", "fail", f"{runtime} is not a plain runtime of Docker's", 'set docker.runtime = "runc"')


def _docker_group(path: str) -> Iterator[Finding]:
    try:
        status = os.stat(path)
        group = grp.getgrgid(status.st_gid)
    except (OSError, KeyError):
        return
    members = {*group.gr_mem, *(user.pw_name for user in pwd.getpwall() if user.pw_gid == group.gr_gid)} - {"root"}
    if status.st_mode & 0o002:
        yield Finding("docker-group", "fail", "everyone may use Docker's socket, and so is root", f"chmod 660 {path}")
    elif members:
        detail = f"as good as root, through the group {group.gr_name}: {', '.join(sorted(members))}"
        yield Finding("docker-group", "warn", detail, f"sdocker doesn't need that: gpasswd -d USER {group.gr_name}")
    else:
        yield Finding("docker-group", "ok", "only root may use Docker's socket")


def _node(config: Config) -> Iterator[Finding]:
    is_direct = os.environ.get("SDOCKER_MODE") == "direct"
    if not is_direct:
        namespaces = user_checks.user_namespaces()
        if namespaces.status == "fail" and os.getuid() != 0 and os.access(config.docker.socket, os.W_OK):
            is_direct = True
            namespaces = replace(namespaces, status="warn")
        yield namespaces
    yield _mode(is_direct)
    if not is_direct:
        yield from user_checks.examine(config)
    yield from _docker(config, is_direct)
    yield from _docker_group(config.docker.socket)
    yield from device_checks.examine(config, is_direct)


def examine() -> Iterator[Finding]:
    try:
        config = references.checked(configuration.read())
    except SdockerError as error:
        # Every other check of the node would only repeat this.
        yield Finding("config", "fail", error.message, error.hint)
    else:
        yield _config(config)
        yield from _node(config)
    yield from slurm_checks.examine(with_hooks=sdockerd.is_installed())
    yield isolation.check()
