"""The values of -v, --mount and --tmpfs."""

import os
import re

from ..common.errors import SdockerError, suggest
from ..common.frozen import replace
from ..common.units import clean_path, is_within, parse_size
from ..plan.mounts import check_volume_name
from ..wire.values import Mount
from .options import boolean
from .values import csv_fields

# These hold already, or mean nothing on Linux. Relabelling for SELinux would be root changing a user's files.
NO_EFFECT = ("rw", "private", "rprivate", "nosuid", "nodev", "cached", "delegated", "consistent", "z", "Z")
KEYS = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly", "image-subpath": "image-src"}
MOUNT_KEYS = ["type", "source", "target", "readonly", "bind-propagation", "consistency", "tmpfs-size", "tmpfs-mode"]
MOUNT_KEYS += ["image-src", "volume-nocopy"]
SWITCHES = ("readonly", "volume-nocopy")
MOUNT_HINT = "write type=bind,source=SRC,target=DST"


def bind(source: str, target: str, here: str) -> Mount:
    """Makes a bind, whose source may be relative to `here`. Links are resolved only in a path that has `..`."""
    if not source.startswith("/") and not here:
        raise SdockerError(f"can't find {source}: the current directory is gone", "use an absolute path")
    path = os.path.join(here, source)
    return Mount("bind", target, clean_path(path) if ".." not in path.split("/") else os.path.realpath(path))


def data_image(source: str, target: str, inside: str, here: str) -> Mount:
    """Shows a path of a squashfs or SIF file, and is always read-only."""
    return replace(bind(source, target, here), read_only=True, image_path=clean_path(f"/{inside}"))


def names_devices(mount: Mount) -> bool:
    is_own_place = mount.kind == "bind" and mount.source == clean_path(mount.target)
    return is_own_place and is_within(mount.source, "/dev") and not is_within(mount.source, "/dev/shm")


def has_effect(mount: Mount) -> bool:
    """Scripts mount these beside /etc/passwd. Nobody but root can read them, inside or outside."""
    is_closed = mount.source == mount.target and mount.source in ("/etc/shadow", "/etc/gshadow", "/etc/sudoers.d")
    return not is_closed and not names_devices(mount)


def named(source: str, target: str, here: str) -> Mount:
    """As in Docker, a source is a volume's name unless it starts as a path does."""
    if source.startswith(("/", ".")):
        return bind(source, target, here)
    check_volume_name(source)
    return Mount("volume", target, volume=source)


def _unsupported(what: str, option: str, known: str) -> SdockerError:
    return SdockerError(f"{what}: the option {option!r} is not supported", f"these are: {known}")


def _with_tmpfs_option(mount: Mount, option: str, what: str) -> Mount:
    key, _, value = option.partition("=")
    if option in ("exec", "noexec"):
        return replace(mount, no_exec=option == "noexec")
    if key == "size":
        return replace(mount, size=parse_size(value, what))
    if key == "mode" and re.fullmatch(r"[0-7]{1,5}", value):
        return replace(mount, mode=int(value, 8))
    if option in (f"uid={os.getuid()}", f"gid={os.getgid()}"):
        return mount
    raise _unsupported(what, option, "ro, rw, exec, noexec, size=, mode=")


def with_option(mount: Mount, option: str, what: str) -> Mount:
    if option in NO_EFFECT:
        return mount
    if option in ("ro", "readonly", "rro"):
        return replace(mount, read_only=True)
    if option == "nocopy":
        return replace(mount, fills=False) if mount.kind != "bind" else mount
    if mount.kind == "tmpfs":
        return _with_tmpfs_option(mount, option, what)
    if mount.kind == "bind" and option in ("slave", "rslave"):
        return replace(mount, follows_host=True)
    raise _unsupported(what, option, "ro, rw, nocopy, rprivate, rslave")


def volume(text: str, here: str) -> Mount:
    what = f"-v {text}"
    parts = text.split(":")
    if len(parts) > 3 or not all(parts):
        raise SdockerError(
            f"{what}: not SOURCE:TARGET[:OPTIONS]", "is a variable empty? A path with a colon needs --mount"
        )
    if len(parts) == 1:
        return Mount("scratch", text)
    mount = named(parts[0], parts[1], here)
    for option in parts[2].split(",") if len(parts) == 3 else []:
        mount = with_option(mount, option, what)
    return mount


def tmpfs(text: str) -> Mount:
    target, _, options = text.partition(":")
    mount = Mount("tmpfs", target, no_exec=True)
    for option in filter(None, options.split(",")):
        mount = with_option(mount, option, f"--tmpfs {text}")
    return mount


def _fields(text: str, what: str) -> dict[str, str]:
    fields = {}
    for field in csv_fields(text, "--mount"):
        key, equals, value = field.partition("=")
        key = KEYS.get(key.strip().lower(), key.strip().lower())
        if key not in MOUNT_KEYS or not (equals or key in SWITCHES):
            raise SdockerError(f"{what}: {field!r} is not supported", suggest(key, MOUNT_KEYS, MOUNT_HINT))
        fields[key] = value if equals else "true"
    return fields


def _without_options(fields: dict[str, str], here: str, what: str) -> Mount:
    kind = fields.get("type", "volume").lower()
    source = fields.get("source", "")
    target = fields.get("target", "")
    if kind == "image" or (kind == "bind" and "image-src" in fields):
        if not source or not target or not boolean(fields.get("readonly", "true"), what):
            raise SdockerError(f"{what}: not a file to mount read-only", "write type=image,source=data.sqsh,target=DST")
        return data_image(source, target, fields.get("image-src", ""), here)
    if "image-src" in fields:
        raise SdockerError(f"{what}: only an image has a path inside", "add type=image")
    if kind == "volume" and source:
        if "/" in source:
            raise SdockerError(f"{what}: a path needs type=bind", "add type=bind")
        check_volume_name(source)
        return Mount("volume", target, volume=source)
    if not target or kind not in ("bind", "tmpfs", "volume") or bool(source) != (kind == "bind"):
        raise SdockerError(f"{what}: not a bind with source and target, nor a tmpfs with a target", MOUNT_HINT)
    if kind == "bind":
        return bind(source, target, here)
    return Mount("tmpfs", target, no_exec=True) if kind == "tmpfs" else Mount("scratch", target)


def long_form(text: str, here: str) -> Mount:
    what = f"--mount {text}"
    fields = _fields(text, what)
    mount = _without_options(fields, here, what)
    mount = replace(mount, read_only=mount.read_only or boolean(fields.get("readonly", "false"), what))
    if boolean(fields.get("volume-nocopy", "false"), what):
        mount = with_option(mount, "nocopy", what)
    for key, value in fields.items():
        if key.startswith("tmpfs-"):
            mount = with_option(mount, f"{key.removeprefix('tmpfs-')}={value}", what)
    return with_option(mount, fields.get("bind-propagation", "rprivate"), what)
