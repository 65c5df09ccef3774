"""`sdocker-spank`, which the SPANK plugin puts in front of a task: pyxis's options, with pyxis's meaning."""

import os
import pwd
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from ..common import signals
from ..common.errors import SdockerError, tell
from ..common.frozen import replace
from ..common.itself import SELF
from ..common.units import clean_path, is_within
from ..devices import observe
from ..images import files
from ..keeper.client import needs_keeper
from ..mpi import ranks
from ..plan import requirements
from ..plan.command import Command
from ..plan.gpus import split_names
from ..plan.model import SLURM_COMMANDS
from ..rootfs import sources
from ..task import run, services, surroundings
from ..wire.run import Description, GpuChoice, Reuse, RunRequest, Started
from ..wire.values import Metadata, Mount
from . import het_steps, mount_syntax, values
from .het_steps import PASSED

# The image may lack the host's locale, and the host's search paths would break the image's programs.
LEFT_OUT = re.compile(rf"LANG|LANGUAGE|LC_ALL|PATH|LD_LIBRARY_PATH|LD_PRELOAD|({PASSED}|SLURM_SPANK_|SLURM_SDOCKER_).*")
NO_EFFECT = ("bind", "rbind", "unbindable", "runbindable", "x-create=auto", "x-create=dir", "x-create=file")
BATCH_SCRIPT = r"/job\d+/slurm_script$"
# srun puts this before the command, so that a node without the plugin can't run that on the host.
GUARD = "/sdocker-plugin-is-missing-on-this-node:"


def _both(one: str, other: str) -> SdockerError:
    return SdockerError(f"both {one} and {other} were given", "leave one out; sbatch's hold for srun too")


class Settings:
    """An option wins over its environment form."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env
        self.prefix = env.get(f"{PASSED}PREFIX", "container")
        self.forms = ["SDOCKER_CONTAINER_"]
        # Under another prefix, pyxis is there too, and its variables are its own.
        if self.prefix == "container":
            self.forms.append("PYXIS_CONTAINER_")

    def option(self, key: str) -> str:
        return f"--{self.prefix}-{key.lower().replace('_', '-')}"

    def text(self, key: str) -> str:
        values = (self.env.get(start + key) for start in (PASSED, *self.forms))
        return next(filter(None, values), "")

    def switch(self, key: str, default: bool = False) -> bool:
        if f"{PASSED}NO_{key}" in self.env:
            if PASSED + key in self.env:
                raise _both(self.option(key), f"--no-{self.option(key)[2:]}")
            return False
        value = self.text(key).lower()
        return value in ("1", "true", "yes", "y") or (default and value not in ("0", "false", "no", "n"))

    def mounts(self) -> list[str]:
        last = self.text("MOUNTS")
        gathered = self.env.get("SLURM_SDOCKER_MOUNTS", "")
        return [*filter(None, (gathered if last and gathered.endswith(f",{last}") else last).split(","))]

    def access(self) -> tuple[bool, bool]:
        """Returns whether WRITABLE holds, and whether READONLY does.

        An option wins over its opposite's variable too.
        """
        keys = ("WRITABLE", "READONLY")
        writable, read_only = (PASSED + key in self.env for key in keys)
        if not writable and not read_only:
            writable = self.switch("WRITABLE")
            read_only = self.switch("READONLY") or not self.switch("WRITABLE", default=True)
        if writable and read_only:
            raise _both(*map(self.option, keys))
        return writable, read_only

    def user(self) -> str:
        """Returns the value for --user. An empty one means the user of a running container, or else the caller."""
        if self.switch("REMAP_ROOT"):
            return "0"
        return str(os.getuid()) if f"{PASSED}NO_REMAP_ROOT" in self.env else ""

    def unshared(self) -> set[str]:
        names = {*filter(None, self.text("UNSHARE").split(","))}
        if unknown := names - {"net", "ipc", "uts"}:
            raise SdockerError(f"{self.option('UNSHARE')}: {min(unknown)} is not a namespace", "use net, ipc and uts")
        return names


def image_name(text: str) -> tuple[str, bool]:
    """Returns Docker's name for pyxis's [USER@][REGISTRY#]IMAGE, and whether it has to be on the node already."""
    if text.startswith((".", "/")):
        return text, False
    name = text.removeprefix("docker://").removeprefix("dockerd://")
    name = re.sub(r"^[^/#:]+@(?!sha256:)", "", name)
    return re.sub(r"\\?#", "/", name, count=1), text.startswith("dockerd://")


def _mount_fields(text: str, what: str) -> tuple[str, str, str]:
    source, target, flags, *surplus = *text.split(":"), "", ""
    target = target or source
    is_source = source.startswith((".", "/")) or source in ("tmpfs", "umount")
    if any(surplus) or not is_source or not target.startswith((".", "/")):
        raise SdockerError(f"{what}: not SRC[:DST[:FLAGS]]", "paths start with / or ., and can't contain : or ,")
    return source, target, flags


def mount(text: str, here: str, option: str) -> Mount | None:
    what = f"{option}={text}"
    source, target, flags = _mount_fields(text, what)
    target = os.path.join(here, target)
    if source == "umount":
        return None
    result = Mount("tmpfs", target) if source == "tmpfs" else mount_syntax.bind(source, target, here)
    for flag in filter(None, flags.split("+")):
        if flag == "noexec":
            result = replace(result, no_exec=True)
        elif flag not in NO_EFFECT:
            result = mount_syntax.with_option(result, flag, what)
    return result


def name_and_mode(text: str, option: str) -> tuple[str, Reuse]:
    name, _, mode = text.partition(":")
    modes: tuple[Reuse, ...] = ("auto", "create", "exec", "no_exec")
    for known in modes:
        if (mode or "auto") == known and bool(name) == bool(text):
            return name, known if name else "never"
    raise SdockerError(f"{option}={text}: not NAME[:MODE]", f"the modes are {', '.join(modes)}")


def _node_saves(host: Mapping[str, str]) -> bool:
    """Whether this node saves the container: the step's first does, and those of a part with a path of its own."""
    return host.get("SLURM_NODEID", "0") == "0" or het_steps.OWN_SAVE in host


def _saving(path: str, host: Mapping[str, str]) -> Callable[[Description, Started], Sequence[str]] | None:
    """Returns what gives the command that saves the container. Only the node's first task gets one."""
    from ..images import enroot_files

    enroot_files.check_destination(path)
    if host.get("SDOCKER_MODE") == "direct":
        raise needs_keeper("saving a container")
    if not _node_saves(host) or host.get("SLURM_LOCALID", "0") != "0":
        return None
    if host.get("SLURM_NODEID") == "0" and host.get("SLURM_STEP_NUM_NODES", "1") != "1":
        tell(f"warning: each node has a container of its own, and {path} gets that of {os.uname().nodename}")

    def command(plan: Description, started: Started) -> Sequence[str]:
        if plan.joins:
            raise SdockerError(f"{plan.name} runs in another step, so it can't be saved", "save it once that has ended")
        return [*SELF, "save-container", started.id, path]

    return command


def _without(mounts: list[Mount], path: str) -> list[Mount]:
    """Returns the mounts that `umount:PATH` leaves. Root's home is mounted at /root, and goes by either name."""
    kept = [each for each in mounts if not is_within(clean_path(each.target), path)]
    kept = [each for each in kept if each.origin == "user" or not is_within(each.source, path)]
    for each in kept:
        if each.kind == "bind" and is_within(path, clean_path(each.target)) and len(kept) == len(mounts):
            tell(f"warning: {path} is no mount but a part of the one at {each.target}; to hide it, mount tmpfs:{path}")
    return kept


def _requested_mounts(settings: Settings, here: str) -> tuple[list[Mount], tuple[str, ...]]:
    """Returns the mounts, and the targets of `umount:`. Each of those takes away the earlier mounts at or below it."""
    mounts: list[Mount] = []
    unmounts = []
    if settings.switch("MOUNT_HOME"):
        home = pwd.getpwuid(os.getuid()).pw_dir
        mounts.append(Mount("bind", "/root" if settings.user() == "0" else home, home, origin="default"))
    for text in settings.mounts():
        if found := mount(text, here, settings.option("MOUNTS")):
            mounts.append(found)
        else:
            target = clean_path(os.path.join(here, text.split(":")[1]))
            unmounts.append(target)
            mounts = _without(mounts, target)
    # Of two for one target the first holds, and that must be the user's.
    return sorted(mounts, key=lambda each: each.origin != "user"), tuple(unmounts)


def _own_mounts(program: str, read_only: bool) -> list[Mount]:
    mounts = []
    if re.search(BATCH_SCRIPT, program):
        mounts.append(Mount("bind", program, program, read_only=True, origin="launcher"))
    if read_only:
        mounts += [Mount("tmpfs", path, origin="default") for path in ("/tmp", "/run")]
    return mounts


def _outside_commands(settings: Settings, program: str) -> tuple[str, ...]:
    """A batch script or salloc's shell is there to start steps, so it gets Slurm's commands unasked."""
    starts_steps = bool(re.search(BATCH_SCRIPT, program)) or ranks.rank(settings.env) is None
    return SLURM_COMMANDS if settings.switch("SLURM_COMMANDS", starts_steps) else ()


def _with_namespaces(request: RunRequest, unshared: set[str]) -> RunRequest:
    return replace(
        request,
        network="none" if "net" in unshared else "host",
        ipc="private" if "ipc" in unshared else "shared",
        hostname=os.uname().nodename.partition(".")[0] if "uts" in unshared else "",
    )


def _gpu_choices(host: Mapping[str, str]) -> tuple[GpuChoice, ...]:
    """As in pyxis, the job's NVIDIA_VISIBLE_DEVICES chooses among the task's GPUs."""
    text = host.get("NVIDIA_VISIBLE_DEVICES", "all")
    if "all" in text.split(","):
        return ()
    return (GpuChoice(f"NVIDIA_VISIBLE_DEVICES={text}", names=split_names(text), strict=False),)


def _command(settings: Settings, argv: Sequence[str], entrypoint: str | None, display: dict[str, str]) -> Command:
    host = settings.env
    named = {name: host[name] for name in settings.text("ENV").split(",") if name in host}
    base = {name: value for name, value in host.items() if not LEFT_OUT.fullmatch(name)}
    return Command(tuple(argv), entrypoint, named | display, base, ranks.variables(host, argv))


def build(argv: Sequence[str], host: Mapping[str, str]) -> run.ContainerSpec:
    settings = Settings(host)
    if not argv or not (settings.text("IMAGE") or settings.text("NAME")):
        raise SdockerError("sdocker-spank is for Slurm's plugin to call", "use srun --container-image=IMAGE COMMAND")
    task = observe.task(host, argv)
    text, local = image_name(settings.text("IMAGE"))
    image = files.resolve(text)
    name, reuse = name_and_mode(settings.text("NAME"), settings.option("NAME"))
    writable, read_only = settings.access()
    save = settings.text("SAVE")
    unshared = settings.unshared()
    mounts, unmounts = _requested_mounts(settings, task.directory)
    mounts += _own_mounts(argv[0], read_only)
    request = RunRequest(
        front_end="spank",
        image=image.name,
        is_squashfs=image.is_squashfs,
        requirements=requirements.among(host),
        task=task,
        pull="never" if local else "missing",
        mounts=(*filter(mount_syntax.has_effect, mounts), *ranks.mounts(host)),
        devices=tuple(each.source for each in mounts if mount_syntax.names_devices(each)),
        gpus=_gpu_choices(host),
        driver_capabilities=tuple(filter(None, host.get("NVIDIA_DRIVER_CAPABILITIES", "").split(","))),
        workdir=settings.text("WORKDIR"),
        create_workdir=False,
        mount_directory=False,
        unmounts=unmounts,
        without_home=f"{PASSED}NO_MOUNT_HOME" in host,
        read_only=read_only,
        user=settings.user(),
        writable=writable,
        saves=bool(save) and _node_saves(host),
        name=name,
        reuse=reuse,
        metadata=Metadata(values.shortened(argv), None if settings.switch("ENTRYPOINT") else "", remove=not name),
        outside_commands=_outside_commands(settings, argv[0]),
    )
    request, display = services.connected(_with_namespaces(request, unshared), host, {})
    request, command = surroundings.provided(
        request, _command(settings, argv, request.metadata.entrypoint, display), host
    )
    return run.ContainerSpec(
        request,
        replace(command, unasked=tuple(display)),
        afterwards=_saving(os.path.join(task.directory, save), host) if save else None,
    )


def _run_outside(settings: Settings, argv: Sequence[str]) -> NoReturn:
    """Runs the command on the node, in a part of a step that asks for no container where another part does."""
    for key in (name.removeprefix(PASSED) for name in settings.env if name.startswith(PASSED)):
        if key not in het_steps.OTHER_KEYS and not key.startswith("NO_"):
            tell(f"warning: ignoring {settings.option(key)} without {settings.option('IMAGE')}")
    env = {name: value for name, value in settings.env.items() if PASSED not in name}
    signals.execute(argv, env, "this part runs on the node itself")


def _absolute(text: str, here: str) -> str:
    """Makes the relative paths absolute in a list of mounts, or in an image's name."""
    return re.sub(r"(^|[,:])(?=\.)", lambda start: f"{start[1]}{here}/", text)


def _for_later_steps(host: Mapping[str, str], here: str) -> dict[str, str]:
    """Slurm hands a job's options on to each srun, which may be started in another directory."""
    handed_on = re.compile(r"SLURM_SDOCKER_MOUNTS|SLURM_SPANK_.*_sdocker_\w+_(mounts|image)")
    if "," in here or ":" in here:
        # A list of mounts can't hold such a path.
        return {**host}
    return {name: _absolute(value, here) if handed_on.fullmatch(name) else value for name, value in host.items()}


def own_command(words: Sequence[str], host: Mapping[str, str]) -> list[str]:
    """Returns the task's command without the guard, which with --multi-prog is a word of its own."""
    # Before Slurm 23.11 the plugin can only replace the command's first word.
    argv = [*filter(None, [host.get(f"{PASSED}COMMAND")]), *words]
    if argv[:1] == [GUARD]:
        return argv[1:]
    return [word.removeprefix(GUARD) for word in argv[:1]] + argv[1:]


def start(words: Sequence[str]) -> None:
    given = observe.environment()
    host = het_steps.with_own_options(given)
    settings = Settings(host)
    argv = own_command(words, host)
    if argv and het_steps.PARTS in given and not (settings.text("IMAGE") or settings.text("NAME")):
        _run_outside(settings, argv)
    wanted = build(argv, host)
    sources.check(wanted.request.mounts, ())
    run.start(wanted, _for_later_steps(host, wanted.request.task.directory))
