"""What is mounted where: the user's mounts, the site's, and the defaults."""

import posixpath
import re
from collections.abc import Sequence

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import clean_path, is_within
from ..wire.config import Config
from ..wire.run import RunRequest
from ..wire.values import Image, Mount
from .model import ZONES

HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
SYSTEM_TREES = ("/bin", "/boot", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr")
SYSTEM_DIRECTORIES = ("/", "/opt", "/var", "/var/lib", "/var/run")
# NVIDIA's runtime can be set to read mounts here as requests for GPUs.
DEVICE_REQUESTS = ("/var/run/nvidia-container-devices", "/run/nvidia-container-devices")
# What launchers make for a job. In these places it needs no mount root of the site's.
LAUNCHER_FILES = re.compile(
    r"^/dev/shm$|^/run/munge$|/(pmix\.[\d.]+|spmix_appdir_[\d_.]+|job\d+/slurm_script)$|/(ompi|prte|prterun|prted)\."
    r"|^/tmp/\.X11-unix/X\d+$|[Xx]auth[^/]*$|^/tmp/nvidia-mps$"
)
LAUNCHER_PLACES = ("/dev/shm", "/run", "/tmp", "/var")
MAX_PATH = 4096


def _is_system(path: str, *trees: str) -> bool:
    """Whether it is within one of the trees. /dev/shm holds ordinary files, so it doesn't count."""
    return is_within(path, *trees) and not is_within(path, "/dev/shm")


def _hides_system(path: str) -> bool:
    return path in SYSTEM_DIRECTORIES or _is_system(path, *SYSTEM_TREES)


def is_reserved(target: str) -> bool:
    return target == "/" or _is_system(target, "/dev", "/proc", *DEVICE_REQUESTS)


def source_refusal(path: str, origin: str, config: Config) -> SdockerError | None:
    """`path` has no symlinks in it."""
    if origin == "launcher" and path in (ZONES, "/etc/localtime"):
        return None
    if origin == "launcher" and not LAUNCHER_FILES.search(path):
        return SdockerError(f"{path} is not a launcher's directory")
    if origin == "site" or path in HARMLESS_DEVICES or (origin == "launcher" and is_within(path, *LAUNCHER_PLACES)):
        return None
    if _is_system(path, "/dev"):
        return SdockerError(f"{path} can't be mounted", "devices come from Slurm's allocation; leave this mount out")
    if not is_within(path, *map(clean_path, config.mounts.roots)):
        roots = ", ".join(config.mounts.roots) or "none"
        return SdockerError(f"this site's policy does not allow mounting {path}", f"it allows paths under: {roots}")
    return None


def check_volume_name(name: str) -> None:
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{1,254}", name):
        hint = f"use 2 to 255 letters, digits and _.-, or for a directory write ./{name[:200]}"
        raise SdockerError(f"{name[:200]!r} is not a volume's name", hint)


def _checked(mount: Mount, config: Config) -> Mount | None:
    if not mount.target.startswith("/"):
        raise SdockerError(
            f"the mount target {mount.target!r} is not an absolute path", "start it with /; for ~, write $HOME"
        )
    mount = replace(mount, target=clean_path(mount.target))
    refusal = source_refusal(mount.source, mount.origin, config) if mount.kind == "bind" else None
    if is_reserved(mount.target):
        refusal = refusal or SdockerError(f"nothing can be mounted at {mount.target}", "choose a target like /data")
    if mount.size < 0 or not 0 <= mount.mode <= 0o7777:
        refusal = SdockerError(f"the size or mode of the mount at {mount.target} is out of range")
    if refusal and mount.origin == "user":
        raise refusal
    return None if refusal else mount


def _covered(path: str, mounts: Sequence[Mount]) -> bool:
    return is_within(path, *(mount.target for mount in mounts))


def _shows(path: str, mounts: Sequence[Mount]) -> bool:
    """Whether the host's `path` appears at the same path inside."""
    above = [mount for mount in mounts if is_within(path, mount.target)]
    nearest = max(above, key=lambda mount: len(mount.target), default=None)
    return nearest is not None and nearest.kind == "bind" and nearest.source == nearest.target


def home_inside(name: str, home: str) -> str:
    return f"/home/{name}" if not home.startswith("/") or _hides_system(clean_path(home)) else clean_path(home)


def _check_request(request: RunRequest, image: Image) -> None:
    if any(mount.origin == "site" for mount in request.mounts):
        raise SdockerError("only the site's policy can make a site mount")
    paths = [request.workdir, request.task.directory, image.workdir]
    paths += [path for mount in request.mounts for path in (mount.source, mount.target)]
    if len(longest := max(paths, key=len)) > MAX_PATH:
        raise SdockerError(f"the path {longest[:80]}... is longer than {MAX_PATH} characters", "use a shorter one")


def _requested_and_site(request: RunRequest, config: Config) -> list[Mount]:
    """Returns the request's mounts and the site's. Of several with one target, the first wins."""
    site = [Mount("bind", m.target or m.source, m.source, m.read_only, origin="site") for m in config.mounts.site]
    site = [mount for mount in site if not is_within(clean_path(mount.target), *request.unmounts)]
    by_target: dict[str, Mount] = {}
    for mount in filter(None, (_checked(mount, config) for mount in (*request.mounts, *site))):
        first = by_target.setdefault(mount.target, mount)
        if first != mount and first.origin == mount.origin == "user":
            raise SdockerError(f"two different mounts have the target {mount.target}", "leave one out")
    return list(by_target.values())


def _needs_directory_mount(request: RunRequest, image_workdir: str, mounts: Sequence[Mount]) -> bool:
    here = request.task.directory
    if not request.mount_directory or not here:
        return False
    hides_workdir = image_workdir != here and is_within(image_workdir, here)
    return not (_hides_system(here) or hides_workdir or _covered(here, mounts))


def _workdir(request: RunRequest, image_workdir: str, mounts: Sequence[Mount]) -> str:
    here = request.task.directory
    start_here = image_workdir == "/" and request.mount_directory and here and _shows(here, mounts)
    default = here if start_here else image_workdir
    if not request.workdir:
        return default
    if not request.workdir.startswith("/"):
        suggestion = posixpath.normpath(posixpath.join(default, request.workdir))
        raise SdockerError(f"the working directory {request.workdir!r} is not absolute", f"write {suggestion}")
    return clean_path(request.workdir)


def arrange(
    request: RunRequest, image: Image, home: str, config: Config
) -> tuple[tuple[Mount, ...], str, tuple[str, ...]]:
    """Returns the mounts, parents first, the working directory, and warnings.

    Without a `home`, nothing is put there.
    """
    _check_request(request, image)
    mounts = _requested_and_site(request, config)
    here = request.task.directory
    image_workdir = clean_path(image.workdir or "/")
    warnings: tuple[str, ...] = ()
    if _needs_directory_mount(request, image_workdir, mounts):
        if allowed := _checked(Mount("bind", here, here, origin="default"), config):
            mounts.append(allowed)
        else:
            warnings = (f"{here} is not mounted: this site's policy does not allow it",)
    for index, mount in enumerate(mounts):
        if mount.read_only and mount.follows_host:
            mounts[index] = replace(mount, follows_host=False)
            warnings += (f"{mount.target} is read-only, so it won't show later mounts, which would be writable",)
    if home and not _covered(home, mounts):
        mounts.append(Mount("scratch", home, origin="default"))
    workdir = _workdir(request, image_workdir, mounts)
    creatable = (request.create_workdir or not request.workdir) and not is_reserved(workdir)
    if creatable and workdir not in [mount.target for mount in mounts]:
        mounts.append(Mount("directory", workdir, origin="default"))
    return tuple(sorted(mounts, key=lambda mount: mount.target.count("/"))), workdir, warnings
