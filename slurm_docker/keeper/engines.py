"""Root's part in a job's own Docker: its directories. The engine holds nothing that its user lacks."""

import contextlib
import os
import re
import shutil

from ..common import mountinfo
from ..common.errors import SdockerError
from ..common.units import is_within
from ..devices.driver import SYSTEM_PATH
from ..rootfs import workdir
from ..slurm import cgroups
from ..slurm.jobs import JobWatch
from ..wire.config import Config
from ..wire.operations import EnginePlaces

RUNTIME = "/run/sdocker/engines"
PROGRAMS = {"dockerd": "docker.io", "docker": "docker-cli", "rootlesskit": "rootlesskit", "slirp4netns": "slirp4netns"}
# An overlay can't have its changes on these.
UNFIT = ("overlay", "nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "fuse", "panfs", "wekafs")


def is_allowed(config: Config) -> bool:
    rules = (config.images, config.registries)
    has_rules = any("*" not in each.allow or each.deny for each in rules) or config.images.from_files == "deny"
    return config.engine.use == "allow" or (config.engine.use == "auto" and not has_rules)


def _file_system(path: str) -> str:
    covering = [entry for entry in mountinfo.read() if is_within(os.path.realpath(path), entry.point)]
    return max(reversed(covering), key=lambda entry: len(entry.point)).kind


def _is_open(device: str) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(device).st_mode & 0o006 == 0o006
    return False


def lacking(config: Config) -> tuple[str, str] | None:
    """What keeps every user of the node from having one, and the admin's fix."""
    if not is_allowed(config):
        return "this site's policy does not allow it", 'set engine.use = "allow"'
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]:
        return f"{' and '.join(missing)} is not installed", f"install {' '.join(map(PROGRAMS.__getitem__, missing))}"
    if cgroups.read("/proc/sys/user/max_user_namespaces") in ("", "0"):
        return "the node allows no user namespaces", "set the sysctl user.max_user_namespaces above 0"
    if not _is_open("/dev/net/tun"):
        return "users can't open /dev/net/tun", "modprobe tun; chmod 666 /dev/net/tun"
    if (kind := _file_system(config.engine.directory)).partition(".")[0] in UNFIT:
        return f"{config.engine.directory} is on {kind}", "set engine.directory to one on a local disk"
    return None


def unavailable(cause: str, fix: str) -> SdockerError:
    return SdockerError(f"a job can't have its own Docker on {os.uname().nodename}: {cause}", f"for an admin: {fix}")


def provide(config: Config, job: int, uid: int, gid: int) -> EnginePlaces:
    runtime, data = (f"{top}/sdocker-{job}-{uid}" for top in (RUNTIME, config.engine.directory))
    for top in (RUNTIME, config.engine.directory):
        os.makedirs(top, 0o755, exist_ok=True)
        if not workdir.is_roots_alone(top):
            raise unavailable(f"others than root can write to {top}", f"chown root {top}; chmod go-w {top}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(data, 0o700)
    os.chown(data, uid, gid)
    # A socket's path must be short, but a user must not be able to fill /run.
    with contextlib.suppress(FileExistsError):
        os.symlink(f"{data}/run", runtime)
    return EnginePlaces(runtime, data, config.engine.subnet)


def remove_ended(config: Config, jobs: JobWatch) -> None:
    """Slurm has ended their processes, and their mounts went with those."""
    paths = (*workdir.entries(config.engine.directory), *workdir.entries(RUNTIME))
    found = {path: int(match[1]) for path in paths if (match := re.search(r"/sdocker-(\d+)-\d+$", path))}
    jobs.keep_only({*found.values()})
    ended = {job for job in {*found.values()} if jobs.has_ended(job, "")}
    for path, job in found.items():
        if job in ended and workdir.is_roots_alone(os.path.dirname(path)):
            workdir.remove(path)
