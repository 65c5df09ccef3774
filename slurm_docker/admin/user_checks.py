"""The doctor's checks of what a user needs of the node to make containers."""

import contextlib
import glob
import os
import platform
import re
import shlex
import shutil
from collections.abc import Iterator

from .. import launcher
from ..common import programs
from ..common.errors import SdockerError
from ..common.units import parse_size
from ..engine.settings import NEWER_DOCKER, OLDEST_DOCKER
from ..helper import directories, ranges
from ..images import squashfs
from ..keeper import callers, engines, own
from ..plan import ids
from ..rootfs import namespaces, squashfuse
from ..slurm import cgroups
from ..wire import sdockerd
from ..wire.config import Config
from ..wire.values import Finding, Status
from . import layout

# For each sysctl that forbids a container's namespaces when it is 0, a value that allows them.
SYSCTLS = {
    "user.max_user_namespaces": 65536,
    "user.max_mnt_namespaces": 65536,
    "user.max_pid_namespaces": 65536,
    "kernel.unprivileged_userns_clone": 1,
}


def _sysctl(name: str) -> str:
    return cgroups.read(f"/proc/sys/{name.replace('.', '/')}")


def _obstacle() -> tuple[str, str] | None:
    """Returns the setting that keeps users from their namespaces, and the line that changes it."""
    for name, value in SYSCTLS.items():
        if _sysctl(name) == "0":
            return f"the sysctl {name} is 0", f"echo {name}={value} >> /etc/sysctl.d/90-sdocker.conf; sysctl --system"
    program = os.path.realpath(launcher.PROGRAM)
    if cgroups.read(layout.APPARMOR_SWITCH) != "1":
        return None
    if program not in cgroups.read(layout.PROFILE):
        path = layout.PROFILE if os.getuid() == 0 else f"{layout.PROFILE}-{os.getuid()}"
        text = shlex.quote(layout.apparmor_profile(os.path.basename(path), program))
        return "AppArmor restricts user namespaces", f"echo {text} > {path}; apparmor_parser -r {path}"
    if not glob.glob(layout.LOADED_PROFILE):
        cause = "AppArmor restricts user namespaces, and sdocker's profile is not loaded"
        return cause, f"apparmor_parser -r {layout.PROFILE}"
    return None


def user_namespaces() -> Finding:
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 12):
        detail = f"Linux {platform.release()} lacks the mount calls that sdocker uses"
        return Finding("kernel", "fail", detail, "use Linux 5.12 or later")
    obstacle = _obstacle()
    try:
        os.close(namespaces.make_own(callers.own_identity())[0])
    except SdockerError as error:
        cause, fix = obstacle or (error.message, "let users run `unshare --user --map-root-user --mount true`")
        return Finding("namespaces", "fail", f"you can have no user namespace: {cause}", fix)
    # AppArmor may have a profile that we don't know, but it never stops root.
    if obstacle and (os.getuid() == 0 or "sysctl" in obstacle[0]):
        return Finding("namespaces", "fail", *obstacle)
    return Finding("namespaces", "ok", "you can make a user namespace")


def _is_open_to_all(device: str) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(device).st_mode & 0o006 == 0o006
    return False


def _mounting() -> Finding:
    unpacking = "each job has to unpack its image, as that can't be mounted here"
    try:
        server = squashfuse.program()
    except SdockerError as error:
        return Finding("squashfs", "warn", unpacking, error.hint)
    if not _is_open_to_all("/dev/fuse"):
        return Finding("squashfs", "warn", unpacking, "modprobe fuse; chmod 666 /dev/fuse")
    if squashfuse.is_old():
        detail = f"images are mounted with {server}, which is slow, and unpacked if they have extended attributes"
        return Finding("squashfs", "warn", detail, f"for 0.2 or later, {programs.how_to_get('squashfuse')}")
    return Finding("squashfs", "ok", f"images are mounted with {server}")


def _stores() -> Finding:
    try:
        squashfs.toolset()
    except SdockerError as error:
        return Finding("stores", "fail", "without squashfs-tools 4.6 or later, no image can be stored", error.hint)
    if not programs.find("skopeo"):
        return Finding("stores", "warn", "without skopeo, you can't pull or push", programs.how_to_get("skopeo"))
    return Finding("stores", "ok", "you can pull, load, commit and push images")


def _network() -> Finding:
    if not programs.find("slirp4netns"):
        fix = programs.how_to_get("slirp4netns")
    elif not _is_open_to_all("/dev/net/tun"):
        fix = "modprobe tun; chmod 666 /dev/net/tun"
    else:
        return Finding("network", "ok", "a container can have a network of its own")
    return Finding("network", "warn", "a container can have the node's network or none, but no bridge", fix)


def _changes(config: Config) -> Finding:
    if sdockerd.is_installed():
        path, fix = directories.work(config), "set images.work_directory in the policy to a directory on a local disk"
    else:
        fix = "set SDOCKER_WORK_DIR to a directory on a local disk"
        path = own.work_directory()
    existing = path
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    kind = own.file_system(existing)
    free = shutil.disk_usage(existing).free
    detail = f"containers' changes go to {path}, on {kind}, with {free / 2**30:.1f} GiB free"
    if kind in own.UNFIT:
        return Finding("changes", "fail", f"{path} is on {kind}, which can't hold containers' changes", fix)
    if kind == "tmpfs":
        return Finding("changes", "warn", f"{detail}, and count as the job's memory", fix)
    if free < parse_size(config.images.min_free_space, "images.min_free_space"):
        return Finding("changes", "warn", f"{detail}, which is too little", f"free some space, or {fix}")
    return Finding("changes", "ok", detail)


def _line_for_a_range(name: str, config: Config) -> str:
    entries = [*ids.parse(cgroups.read(ranges.USERS)), *ids.parse(cgroups.read(ranges.GROUPS))]
    if any(owner in (name, str(os.getuid())) for owner, _ in entries):
        return "install uidmap (shadow-utils on RHEL), and have the range in both /etc/subuid and /etc/subgid"
    first = max(100000, config.ranges.pool.stop, *(taken.stop for _, taken in entries))
    span = f"{first}-{first + 65535}"
    return f"usermod --add-subuids {span} --add-subgids {span} {name}"


def _ranges(config: Config) -> Finding:
    ranges.check_apart(config.ranges.pool)
    if os.getuid() == 0:
        return Finding("ranges", "ok", f"users have their ranges from {ranges.USERS}, or from the policy's pool")
    namespace, maps = own.make_namespace()
    os.close(namespace)
    if maps.has_range:
        return Finding("ranges", "ok", "you have a range of ids, so an image's users are distinct")
    detail = "you have no range of ids: root inside works, but it has no other users, and you can't build"
    return Finding("ranges", "warn", detail, _line_for_a_range(callers.own_identity().name, config))


def _engine(config: Config) -> Finding:
    if lacking := engines.lacking(config):
        cause, fix = lacking
        status: Status = "warn" if engines.is_allowed(config) else "skip"
        return Finding("engine", status, f"build, compose and with-docker can't run: {cause}", fix)
    if programs.version("dockerd", "--version") < OLDEST_DOCKER:
        return Finding("engine", "warn", "build, compose and with-docker can't run: Docker is too old", NEWER_DOCKER)
    return Finding("engine", "ok", "the node has the programs for build, compose and with-docker")


def examine(config: Config) -> Iterator[Finding]:
    yield _mounting()
    yield _stores()
    yield _network()
    for name, check in (("changes", _changes), ("ranges", _ranges)):
        try:
            yield check(config)
        except SdockerError as error:
            yield Finding(name, "fail", error.message, error.hint)
    yield _engine(config)
