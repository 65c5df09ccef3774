"""`sdocker admin install` and `uninstall`. A manifest of checksums tells our files from the site's."""

import contextlib
import fnmatch
import glob
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from .. import launcher
from ..common.errors import SdockerError
from ..common.files import write_file
from ..slurm import conf
from ..wire import config
from ..wire.files import Manifest, Unreadable, read
from . import layout, upgrade

LINK = 0
# The content and mode for each path.
Files = dict[str, tuple[bytes, int]]


@dataclass(frozen=True)
class Target:
    root: str
    slurm_directory: str
    dry_run: bool

    def path(self, path: str) -> str:
        return os.path.join(self.root, path.lstrip("/"))

    def text(self, path: str) -> str:
        with contextlib.suppress(OSError), open(self.path(path), errors="replace") as file:
            return file.read()
        return ""

    def matches(self, patterns: list[str]) -> list[str]:
        return ["/" + path for each in patterns for path in glob.glob(each.lstrip("/"), root_dir=self.root)]

    def digest(self, path: str) -> str | None:
        """Returns the checksum of a file or a link, or None if there is neither."""
        if os.path.islink(self.path(path)):
            return _digest(os.fsencode(os.readlink(self.path(path))))
        with contextlib.suppress(FileNotFoundError), open(self.path(path), "rb") as file:
            return _digest(file.read())
        return None

    def manifest(self) -> dict[str, str]:
        try:
            return read(Manifest, text.encode()).files if (text := self.text(layout.MANIFEST)) else {}
        except Unreadable:
            raise SdockerError(
                f"{self.path(layout.MANIFEST)} is damaged or from a newer sdocker", "remove it, and what it lists"
            ) from None

    def write(self, path: str, content: bytes, mode: int) -> None:
        if self.dry_run:
            return
        os.makedirs(os.path.dirname(self.path(path)), exist_ok=True)
        if mode == LINK:
            self.remove(path)
            os.symlink(content, self.path(path))
        else:
            write_file(self.path(path), content, mode)

    def remove(self, path: str) -> None:
        if not self.dry_run:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path(path))

    def save_manifest(self, files: dict[str, str]) -> None:
        self.write(layout.MANIFEST, json.dumps(vars(Manifest(files)), indent=1).encode(), 0o644)

    def slurm_values(self, key: str) -> list[str]:
        lines = conf.read("slurm.conf", self.path(self.slurm_directory))
        return [value for line in lines for found, value in line if found == key.lower()]

    def plugstack(self) -> str:
        named = self.slurm_values("PlugStackConfig") or ["plugstack.conf"]
        return os.path.join(self.slurm_directory, named[-1])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _template(name: str, programs: str) -> bytes:
    with open(f"{launcher.DATA}/conf/{name}", "rb") as file:
        return file.read().replace(b"@BIN@", programs.encode())


def _compile_plugin(headers: str | None) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        command = [*shlex.split(os.environ.get("CC", "cc")), "-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra"]
        command += [*shlex.split(os.environ.get("CFLAGS", "")), *([f"-I{headers}"] if headers else [])]
        command += ["-shared", "-fPIC", "-o", f"{scratch}/plugin", f"{launcher.DATA}/spank/sdocker.c"]
        try:
            subprocess.run(command, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = next((line for line in getattr(error, "stderr", "").splitlines() if "error" in line), str(error))
            raise SdockerError(
                f"can't build the SPANK plugin: {cause}",
                "install gcc and Slurm's headers (libslurm-dev or slurm-devel), "
                "or pass --slurm-include DIR or --no-plugin",
            ) from None
        with open(f"{scratch}/plugin", "rb") as file:
            return file.read()


def _build_plugin(headers: str | None, is_for_here: bool) -> bytes:
    if headers and not os.path.exists(f"{headers}/slurm/spank.h"):
        raise SdockerError(f"--slurm-include {headers} has no slurm/spank.h", "name the directory above slurm/")
    if headers is None and (sinfo := shutil.which("sinfo", path=conf.environment()["PATH"])):
        headers = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(sinfo))), "include")
    plugin = _compile_plugin(headers)
    built, running = layout.plugin_release(plugin), conf.release() if is_for_here else None
    if running and built != running:
        raise SdockerError(f"the headers are Slurm {built}'s, but this is Slurm {running}", "pass --slurm-include DIR")
    return plugin


def _check_programs(programs: str) -> None:
    """Root will run this code, and every user has to."""
    for path in (f"{programs}/sdockerd", launcher.PROGRAM, sys.executable):
        hint = "install sdocker as root with the system's Python: python3 -m venv /opt/sdocker"
        if not os.path.exists(path):
            raise SdockerError(f"{path} is missing", hint)
        if place := layout.untrusted(path):
            raise SdockerError(f"root would run {path}, but {place} is not root's alone", hint)
        path = os.path.realpath(path)
        while path != "/":
            if not os.stat(path).st_mode & 0o001:
                raise SdockerError(f"users can't run sdocker: {path} is closed to them", f"{hint}, with umask 022")
            path = os.path.dirname(path)


def _plugstack_for_all_nodes(
    target: Target, main: str, line: str, manifest: dict[str, str]
) -> tuple[Files, str | None]:
    """In a configless cluster the controller sends plugstack.conf, but no directory that it includes."""
    is_copy = conf.is_copy(target.slurm_directory)
    if not is_copy and target.digest(main) in (None, manifest.get(main)):
        return {main: (f"{line}\n".encode(), 0o644)}, "Install sdocker on every node before `scontrol reconfigure`."
    if re.search(r"^[^#\n]*spank_sdocker\.so", target.text(main), re.MULTILINE):
        return {}, None
    return (
        {},
        f"Once every node has sdocker, add to {'plugstack.conf on the controller' if is_copy else main}:\n  {line}",
    )


def _includes(target: Target, stack: str) -> list[str]:
    patterns = re.findall(r"^\s*include\s+(\S+)", target.text(stack), re.MULTILINE)
    return [os.path.normpath(os.path.join(os.path.dirname(stack), pattern)) for pattern in patterns]


def _plugstack(target: Target, line: str, manifest: dict[str, str]) -> tuple[Files, str | None]:
    """Returns the files to write, and the line that the admin has to add, if any."""
    main = target.plugstack()
    if conf.is_copy(target.slurm_directory) or "configless" in ",".join(target.slurm_values("SlurmctldParameters")):
        return _plugstack_for_all_nodes(target, main, line, manifest)
    own = f"{os.path.dirname(main)}/plugstack.conf.d/sdocker.conf"
    include = f"include {os.path.dirname(own)}/*.conf"
    files = {own: (f"{line}\n".encode(), 0o644)}
    if target.digest(main) in (None, manifest.get(main)):
        return files | {main: (f"{include}\n".encode(), 0o644)}, None
    if any(fnmatch.fnmatch(own, pattern) for pattern in _includes(target, main)):
        return files, None
    if re.search(r"^[^#\n]*spank_sdocker\.so", target.text(main), re.MULTILINE):
        return {}, None
    return files, f"Add to {main}:\n  {include}"


def _check_options(programs: str, prefix: str | None) -> None:
    if not re.fullmatch(r"/[\w./+-]*", programs):
        raise SdockerError(
            f"{programs!r} can't stand in plugstack.conf or a unit file", "use an absolute path without spaces"
        )
    if prefix is not None and not re.fullmatch(r"[a-z][a-z0-9-]{0,30}", prefix):
        raise SdockerError(f"--option-prefix {prefix!r} can't begin an option", "use a word like docker")


def _leave_to_package(target: Target, manifest: dict[str, str]) -> Iterator[str]:
    """Removes the unit and the link of an earlier installation by pip, which would hide the package's."""
    for path in (layout.UNIT, layout.COMMAND):
        if path in manifest:
            yield _remove_if_ours(target, path, manifest.pop(path))
    for path in (config.PATH, *layout.HOOKS.values()):
        manifest.pop(path, None)


def _basic_files(programs: str) -> Files:
    """Returns the files to install, apart from the plugin's."""
    if programs == layout.PACKAGED:
        return {}
    files = {
        config.PATH: (_template("config.toml", programs), 0o644),
        layout.UNIT: (_template("sdockerd.service", programs), 0o644),
        **{path: (_template(key.lower(), programs), 0o755) for key, path in layout.HOOKS.items()},
    }
    if programs not in ("/usr/local/bin", "/usr/bin"):
        files[layout.COMMAND] = (f"{programs}/sdocker".encode(), LINK)
    return files


def _installed_prefix(target: Target, manifest: dict[str, str]) -> str | None:
    for path in manifest:
        if match := re.search(r"^required .* prefix=(\S+)", target.text(path)):
            return match[1]
    return None


def _plugstacks(target: Target) -> list[str]:
    """Returns the files in which Slurm looks for plugins, with those that our own plugstack.conf would include."""
    main = target.plugstack()
    stacks = [main, *target.matches([f"{os.path.dirname(main)}/plugstack.conf.d/*.conf"])]
    for stack in stacks:
        stacks += [path for path in target.matches(_includes(target, stack)) if path not in stacks]
    return stacks


def _has_pyxis(target: Target) -> bool:
    return any(re.search(r"^[^#\n]*spank_pyxis", target.text(stack), re.MULTILINE) for stack in _plugstacks(target))


def _write_files(target: Target, files: Files, manifest: dict[str, str]) -> Iterator[str]:
    try:
        for path, (content, mode) in files.items():
            there = target.digest(path)
            if there == _digest(content):
                yield f"unchanged   {target.path(path)}"
            elif there in (None, manifest.get(path)):
                target.write(path, content, mode)
                manifest[path] = _digest(content)
                yield f"{'would write' if target.dry_run else 'wrote':11} {target.path(path)}"
            else:
                yield f"kept        {target.path(path)} (the site's own)"
    finally:
        target.save_manifest(manifest)


def _hooks_note(target: Target) -> str | None:
    missing = {key: path for key, path in layout.HOOKS.items() if path not in target.slurm_values(key)}
    if not missing:
        return None
    where = " on the controller" if conf.is_copy(target.slurm_directory) else ""
    note = f"Add to slurm.conf{where}:" + "".join(f"\n  {key}={path}" for key, path in missing.items())
    if taken := " and ".join(key for key in missing if target.slurm_values(key)):
        note += f"\nIt has its own {taken}. Before Slurm 24.05 there can be only one: call sdocker's from yours."
    return note


def _next_steps(target: Target, plugstack_note: str | None, has_profile: bool) -> list[str]:
    notes = [note for note in (_hooks_note(target), plugstack_note) if note]
    if not re.search("contain|x11", ",".join(target.slurm_values("PrologFlags")), re.IGNORECASE):
        notes.append("For sdockerd to start each job's keeper, slurm.conf also needs Contain among its PrologFlags.")
    commands = [f"apparmor_parser -r {layout.PROFILE}"] if has_profile else []
    commands += ["systemctl daemon-reload", "systemctl enable sdockerd", "systemctl restart sdockerd"]
    commands += ["scontrol reconfigure", "sdocker doctor"]
    return [*notes, "\n  ".join(["Then:", *commands])]


def _profile(target: Target) -> Files:
    """Returns AppArmor's profile if the node needs one. It names only the shim, which makes every user namespace."""
    is_set = re.search(
        r"(?m)^kernel\.apparmor_restrict_unprivileged_userns *= *1", target.text(layout.APPARMOR_SETTING)
    )
    if target.text(layout.APPARMOR_SWITCH).strip() != "1" and not is_set:
        return {}
    text = layout.apparmor_profile("sdocker-shim", os.path.realpath(launcher.PROGRAM))
    return {layout.PROFILE: (f"{text}\n".encode(), 0o644)}


def install(target: Target, programs: str, plugin: bool, headers: str | None, prefix: str | None) -> Iterator[str]:
    """Yields the lines of its report."""
    _check_options(programs, prefix)
    # A user's dry run can't read the records.
    is_for_here = target.root == "/" and os.geteuid() == 0
    if target.root == "/":
        _check_programs(programs)
    if is_for_here:
        upgrade.refuse_while_containers_run()
    manifest = target.manifest()
    files = _basic_files(programs) | _profile(target)
    plugstack_note = None
    if programs == layout.PACKAGED:
        yield from _leave_to_package(target, manifest)
    if plugin:
        files[layout.PLUGIN] = (_build_plugin(headers, target.root == "/"), 0o755)
        # An upgrade keeps the prefix.
        prefix = prefix or _installed_prefix(target, manifest) or ("docker" if _has_pyxis(target) else "container")
        line = f"required {layout.PLUGIN} program={programs}/sdocker-spank prefix={prefix}"
        stack, plugstack_note = _plugstack(target, line, manifest)
        files |= stack
    yield from _write_files(target, files, manifest)
    if is_for_here:
        yield from upgrade.remove_leftovers(target.dry_run)
    yield from (f"\n{note}" for note in _next_steps(target, plugstack_note, layout.PROFILE in files))


def _still_needed(target: Target, manifest: dict[str, str]) -> dict[str, str]:
    """Returns those of our files that the site's configuration names, each with the place that names it."""
    # Slurm drains a node whose prolog is missing, and starts no job without a required plugin.
    needed = {
        path: f"slurm.conf has {key}={path}" for key, path in layout.HOOKS.items() if path in target.slurm_values(key)
    }
    for stack in _plugstacks(target):
        names_plugin = re.search(rf"^[^#\n]*{re.escape(layout.PLUGIN)}", target.text(stack), re.MULTILINE)
        if names_plugin and target.digest(stack) != manifest.get(stack):
            needed[layout.PLUGIN] = f"{stack} names it"
    return needed


def _remove_if_ours(target: Target, path: str, digest: str) -> str:
    """Returns a line for the report. A plugstack.conf has to stay if it includes others' files."""
    included = target.matches(_includes(target, path))
    if target.digest(path) not in (digest, None) or any(not name.endswith("/sdocker.conf") for name in included):
        return f"kept         {target.path(path)} (the site has changed it, or relies on it)"
    target.remove(path)
    return f"{'would remove' if target.dry_run else 'removed':12} {target.path(path)}"


def _remove_empty_directories(target: Target) -> None:
    directories = [layout.LIBRARY, os.path.dirname(config.PATH)]
    plugins = f"{os.path.dirname(target.plugstack())}/plugstack.conf.d"
    # Debian's Slurm brings that directory itself, with a plugstack.conf that includes it.
    if plugins not in map(os.path.dirname, _includes(target, target.plugstack())):
        directories.append(plugins)
    for directory in directories:
        with contextlib.suppress(OSError):
            os.rmdir(target.path(directory))


def uninstall(target: Target) -> Iterator[str]:
    manifest = target.manifest()
    if not manifest:
        raise SdockerError(f"nothing was installed: there is no {target.path(layout.MANIFEST)}", "is --root right?")
    needed = _still_needed(target, manifest)
    for path, digest in [*manifest.items()]:
        if path in needed:
            yield f"kept         {target.path(path)} ({needed[path]}; remove that, and run this again)"
        else:
            yield _remove_if_ours(target, path, digest)
            del manifest[path]
    if manifest:
        target.save_manifest(manifest)
    else:
        target.remove(layout.MANIFEST)
    if not target.dry_run:
        _remove_empty_directories(target)
    if target.root == "/":
        yield "\nThen, once no containers run:\n  systemctl disable --now sdockerd"
        yield "  rm -r /var/cache/sdocker /run/sdocker"
