"""What Apptainer mounts, and where its command starts."""

import os
import pwd
import re
from collections.abc import Iterator, Mapping, Sequence

from ...common.errors import SdockerError, tell
from ...common.frozen import replace
from ...common.units import clean_path, is_within
from ...plan.mounts import source_refusal
from ...wire import config
from ...wire.values import Mount
from .. import mount_syntax, values
from ..options import Options, boolean
from .flags import listed

# A current directory that is one of these is not mounted, and neither is one in the kernel's trees.
IMAGES_OWN = ("/", "/etc", "/bin", "/mnt", "/usr", "/var", "/opt", "/sbin", "/lib", "/lib64")
KERNELS = ("/dev", "/proc", "/sys")
# After a bind's options, a comma and one of these is a further option, and no further bind.
OPTION = re.compile(r"(ro|rw|nonested|image-src=.*|id=.*)")
NO_MOUNT = ("home", "tmp", "cwd", "hostfs", "bind-paths")
HINT = "write SRC, SRC:DST or SRC:DST:ro"


def _bind(source: str, target: str, options: Mapping[str, str], here: str, what: str) -> Mount:
    if unknown := options.keys() - {"ro", "rw", "nonested", "image-src"}:
        hint = "there are ro, rw and image-src"
        raise SdockerError(f"{what}: the option {unknown.pop()!r} is not supported", hint)
    mount = mount_syntax.bind(source, target, here)
    mount = replace(mount, target=target or mount.source, read_only=boolean(options.get("ro") or "false", what))
    if "image-src" in options:
        inside = options["image-src"]
        return mount_syntax.data_image(source, mount.target, "" if inside == "true" else inside, here)
    return mount


def _split_binds(text: str) -> list[str]:
    binds: list[str] = []
    for piece in filter(None, map(str.strip, re.split(r"(?<!\\),", text))):
        if binds and len(re.findall(r"(?<!\\):", binds[-1])) == 2 and OPTION.fullmatch(piece):
            binds[-1] += f",{piece}"
        else:
            binds.append(piece)
    return binds


def _options(fields: Sequence[str]) -> dict[str, str]:
    return {field.partition("=")[0]: field.partition("=")[2] or "true" for field in fields if field}


def _short_form(text: str, here: str) -> Mount:
    parts = [re.sub(r"\\([:,])", r"\1", part) for part in re.split(r"(?<!\\):", text)]
    if len(parts) > 3 or not parts[0]:
        raise SdockerError(f"--bind {text}: not SRC[:DST[:OPTIONS]]", f"is a variable empty? {HINT}")
    source, target, options = [*parts, "", ""][:3]
    return _bind(source, target, _options(options.split(",")), here, f"--bind {text}")


def _long_form(text: str, here: str) -> Mount:
    names = {"src": "source", "dst": "target", "destination": "target", "readonly": "ro"}
    fields = {names.get(key, key): value for key, value in _options(values.csv_fields(text, "--mount")).items()}
    kind = fields.pop("type", "bind")
    source = fields.pop("source", "")
    target = fields.pop("target", "")
    if kind != "bind" or not source or not target:
        raise SdockerError(f"--mount {text}: not a bind with a source and a target", mount_syntax.MOUNT_HINT)
    return _bind(source, target, fields, here, f"--mount {text}")


def asked(options: Options, here: str) -> list[Mount]:
    """Returns those of --bind and --mount. Of two with one target, the first holds."""
    mounts = [_short_form(bind, here) for text in options.all("--bind") for bind in _split_binds(text)]
    mounts += [_long_form(line, here) for text in options.all("--mount") for line in text.splitlines() if line]
    by_target: dict[str, Mount] = {}
    for mount in mounts:
        first = by_target.setdefault(clean_path(mount.target), mount)
        if (first.source, first.read_only) != (mount.source, mount.read_only):
            tell(f"warning: {mount.source} is not mounted, as {mount.target} is taken by an earlier mount")
    return [mount for mount in by_target.values() if not (mount.source == mount.target and mount.source in KERNELS)]


def home(options: Options, here: str) -> Mount:
    """Returns the home's mount, whether or not it is made. It is the account's, whatever HOME says."""
    if text := options.last("--home"):
        source, _, target = text.partition(":")
        if not source or ":" in target:
            raise SdockerError(f"--home {text}: not SRC or SRC:DST", "is a variable empty?")
        return _bind(source, target, {}, here, f"--home {text}")
    try:
        own = clean_path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        own = clean_path(os.environ.get("HOME", "/"))
    return Mount("bind", "/root" if options.on("--fakeroot") else own, own, origin="default")


def _empty(options: Options, target: str, name: str, here: str, mode: int = 0o1777) -> Mount:
    """Returns a directory in memory, or the one of this name in --workdir."""
    if not options.last("--workdir"):
        return Mount("tmpfs", target, mode=mode)
    return mount_syntax.bind(f"{options.last('--workdir')}/{name}", target, here)


def left_out(options: Options) -> list[str]:
    """Returns the items of --no-mount, with those that other flags imply."""
    items = listed(options, "--no-mount")
    for item in items:
        if item not in NO_MOUNT and not item.startswith("/"):
            tell(f"warning: --no-mount {item} has no effect; these have: {', '.join(NO_MOUNT)}, or a path")
    if options.on("--no-home"):
        items.append("home")
    if options.on("--contain"):
        items += ["cwd", "bind-paths"]
    return items


def usual(options: Options, own: Mount, without: Sequence[str], here: str) -> Iterator[Mount]:
    """Yields the home, which is `own`, and the temporary directories."""
    contains = options.on("--contain")
    if "home" not in without and own.target != "/":
        is_empty = contains and own.origin == "default"
        yield _empty(options, own.target, "home", here, 0o700) if is_empty else own
    for target, name in (("/tmp", "tmp"), ("/var/tmp", "var_tmp")) if "tmp" not in without else ():
        if contains:
            yield _empty(options, target, name, here)
        else:
            # The second is for where the site's policy allows no such mount.
            yield Mount("bind", target, target, origin="default")
            yield Mount("tmpfs", target, origin="default")
    for target in listed(options, "--scratch"):
        yield _empty(options, target, f"scratch/{target}", here, 0o755)


def _nearest(path: str, mounts: Sequence[Mount]) -> Mount | None:
    above = (mount for mount in mounts if is_within(path, clean_path(mount.target)))
    return max(above, key=lambda mount: len(mount.target), default=None)


def of_directory(here: str, mounts: Sequence[Mount]) -> list[Mount]:
    """Returns what it takes to show the current directory, which may be a link out of another mount."""
    if not here or here in IMAGES_OWN or (is_within(here, *KERNELS) and not is_within(here, "/dev/shm")):
        return []
    for path in (here, os.path.realpath(here)):
        if not _nearest(path, mounts):
            return [Mount("bind", path, path, origin="default")]
        if not any(mount.source == mount.target and is_within(path, mount.target) for mount in mounts):
            break
    return []


def is_allowed(mount: Mount) -> bool:
    """Whether to keep a mount. A default one that the site's policy refuses is left out, with a warning."""
    if mount.kind != "bind" or mount.origin != "default":
        return True
    refusal = source_refusal(os.path.realpath(mount.source), mount.origin, config.read())
    if refusal and mount.source not in ("/tmp", "/var/tmp"):
        tell(f"warning: {mount.source} is not mounted: this site's policy does not allow it")
    return not refusal


def start(options: Options, here: str, own_home: str, mounts: Sequence[Mount]) -> str:
    """Returns the directory for a command that was given none: the current one, or else the home, or else /."""

    def exists(path: str) -> bool:
        mount = _nearest(path, mounts)
        if mount and mount.kind == "bind" and path != mount.target:
            return os.path.isdir(os.path.join(mount.source, os.path.relpath(path, mount.target)))
        return bool(mount and mount.target == path) or path in (*IMAGES_OWN, *KERNELS, "/root")

    wanted = [own_home] if options.on("--contain") else [here, own_home]
    return next((path for path in wanted if path and exists(path)), "/")
