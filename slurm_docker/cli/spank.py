"""`sdocker-spank`, which the SPANK plugin puts in front of a task: pyxis's options, with pyxis's meaning."""

import os
import pwd
import re
from collections.abc import Callable, Mapping, Sequence

from ..client import files, observe, run, services, sources
from ..client.site import needs_daemon
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..mpi import wiring
from ..plan.command import Command
from ..plan.model import SLURM_COMMANDS
from ..wire.run import Description, Reuse, RunRequest, Started
from ..wire.values import Metadata, Mount
from . import mount_syntax, values

PASSED = "SDOCKER_SPANK_"
# The image may lack the host's locale, and the host's search paths would break the image's programs.
LEFT_OUT = re.compile(rf"LANG|LANGUAGE|LC_ALL|PATH|LD_LIBRARY_PATH|LD_PRELOAD|({PASSED}|SLURM_SPANK_|SLURM_SDOCKER_).*")


class Settings:
    """An option wins over its environment form."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env
        self.prefix = env.get(f"{PASSED}PREFIX", "container")
        # Under another prefix, pyxis is there too, and its variables are its own.
        self.forms = ["SDOCKER_CONTAINER_", *["PYXIS_CONTAINER_"] * (self.prefix == "container")]

    def option(self, key: str) -> str:
        return f"--{self.prefix}-{key.lower().replace('_', '-')}"

    def text(self, key: str) -> str:
        return next(filter(None, (self.env.get(start + key) for start in (PASSED, *self.forms))), "")

    def switch(self, key: str, default: bool = False) -> bool:
        if f"{PASSED}NO_{key}" in self.env:
            if PASSED + key in self.env:
                option = self.option(key)
                raise SdockerError(
                    f"both {option} and --no-{option[2:]} were given", "leave one out; sbatch's hold for srun too"
                )
            return False
        value = self.text(key).lower()
        return value in ("1", "true", "yes", "y") or (default and value not in ("0", "false", "no", "n"))

    def mounts(self) -> list[str]:
        last, gathered = self.text("MOUNTS"), self.env.get("SLURM_SDOCKER_MOUNTS", "")
        return [*filter(None, (gathered if last and gathered.endswith(f",{last}") else last).split(","))]


def image_name(text: str) -> tuple[str, bool]:
    """Docker's name for pyxis's [USER@][REGISTRY#]IMAGE, and whether it has to be on the node already."""
    if text.startswith((".", "/")):
        return text, False
    name = text.removeprefix("docker://").removeprefix("dockerd://")
    name = re.sub(r"^[^/#:]+@(?!sha256:)", "", name)
    return re.sub(r"\\?#", "/", name, count=1), text.startswith("dockerd://")


def mount(text: str, here: str, option: str) -> Mount | None:
    what, (source, target, flags, *surplus) = f"{option}={text}", [*text.split(":"), "", ""]
    target = target or source
    if (
        any(surplus)
        or not target.startswith((".", "/"))
        or not (source.startswith((".", "/")) or source in ("tmpfs", "umount"))
    ):
        raise SdockerError(f"{what}: not SRC[:DST[:FLAGS]]", "paths start with / or ., and can't contain : or ,")
    if source == "umount":
        return None  # It undoes a mount of enroot's, which sdocker never made.
    target = os.path.join(here, target)
    result = Mount("tmpfs", target) if source == "tmpfs" else mount_syntax.bind(source, target, here)
    for flag in filter(None, flags.split("+")):
        if flag == "noexec":
            result = replace(result, no_exec=True)
        elif flag not in (
            "bind",
            "rbind",
            "unbindable",
            "runbindable",
            "x-create=auto",
            "x-create=dir",
            "x-create=file",
        ):
            result = mount_syntax.with_option(result, flag, what)
    return result


def name_and_mode(text: str, option: str) -> tuple[str, Reuse]:
    name, _, mode = text.partition(":")
    modes: tuple[Reuse, ...] = ("auto", "create", "exec", "no_exec")
    for known in modes:
        if (mode or "auto") == known and bool(name) == bool(text):
            return name, known if name else "never"
    raise SdockerError(f"{option}={text}: not NAME[:MODE]", f"the modes are {', '.join(modes)}")


def _saving(path: str, host: Mapping[str, str]) -> Callable[[Description, Started], Sequence[str]] | None:
    """Each node's first task saves, once the others have ended."""
    from ..client.files import squashfs
    from ..mpi import launcher

    squashfs.check_destination(path)
    if run.backend().mode != "site":
        raise needs_daemon("saving a container")
    if host.get("SLURM_LOCALID", "0") != "0":
        return None

    def command(plan: Description, started: Started) -> Sequence[str]:
        if plan.joins:
            raise SdockerError(f"{plan.name} runs in another step, so it can't be saved", "save it once that has ended")
        return [*launcher.SELF, "save-container", started.id, path]

    return command


def build(argv: Sequence[str], host: Mapping[str, str]) -> run.ContainerSpec:
    settings = Settings(host)
    if not argv or not (settings.text("IMAGE") or settings.text("NAME")):
        raise SdockerError("sdocker-spank is for Slurm's plugin to call", "use srun --container-image=IMAGE COMMAND")
    task = observe.task(host, argv)
    image, local = image_name(settings.text("IMAGE"))
    image, upload = files.resolve(image)
    name, reuse = name_and_mode(settings.text("NAME"), settings.option("NAME"))
    root, save = settings.switch("REMAP_ROOT"), settings.text("SAVE")
    if settings.switch("WRITABLE") and settings.switch("READONLY"):
        both = f"{settings.option('WRITABLE')} and {settings.option('READONLY')}"
        raise SdockerError(f"both {both} were given", "leave one out; sbatch's hold for srun too")
    unshared = {*filter(None, settings.text("UNSHARE").split(","))}
    if unknown := unshared - {"net", "ipc", "uts"}:
        raise SdockerError(f"{settings.option('UNSHARE')}: {min(unknown)} is not a namespace", "use net, ipc and uts")
    mounts = [*filter(None, (mount(text, task.directory, settings.option("MOUNTS")) for text in settings.mounts()))]
    if settings.switch("MOUNT_HOME"):
        home = pwd.getpwuid(os.getuid()).pw_dir
        mounts.append(Mount("bind", "/root" if root else home, home, origin="default"))
    if is_batch := bool(re.search(r"/job\d+/slurm_script$", argv[0])):
        mounts.append(Mount("bind", argv[0], argv[0], read_only=True, origin="launcher"))
    if read_only := settings.switch("READONLY"):
        mounts += [Mount("tmpfs", path, origin="default") for path in ("/tmp", "/run")]
    env = {name: host[name] for name in settings.text("ENV").split(",") if name in host}
    request = RunRequest(
        image=image,
        task=task,
        pull="never" if local else "missing",
        mounts=(*filter(mount_syntax.has_effect, mounts), *wiring.mounts(host)),
        devices=tuple(each.source for each in mounts if mount_syntax.names_devices(each)),
        driver_capabilities=tuple(filter(None, host.get("NVIDIA_DRIVER_CAPABILITIES", "").split(","))),
        workdir=settings.text("WORKDIR"),
        create_workdir=False,
        mount_directory=False,
        read_only=read_only,
        user="0" * root,
        writable=settings.switch("WRITABLE"),
        name=name,
        reuse=reuse,
        network="none" if "net" in unshared else "host",
        ipc="private" if "ipc" in unshared else "auto",
        hostname=os.uname().nodename.partition(".")[0] * ("uts" in unshared),
        metadata=Metadata(values.shortened(argv), None if settings.switch("ENTRYPOINT") else "", remove=not name),
        # A batch script or salloc's shell is there to start steps.
        outside_commands=SLURM_COMMANDS * settings.switch("SLURM_COMMANDS", is_batch or wiring.rank(host) is None),
    )
    request, display = services.connected(request, host, {})
    env |= display
    base = {name: value for name, value in host.items() if not LEFT_OUT.fullmatch(name)}
    return run.ContainerSpec(
        request,
        Command(tuple(argv), request.metadata.entrypoint, env, base, wiring.variables(host, argv)),
        upload=upload,
        afterwards=_saving(os.path.join(task.directory, save), host) if save else None,
    )


def start(words: Sequence[str]) -> None:
    host = observe.environment()
    # Before Slurm 23.11 the plugin can only replace the command's first word.
    wanted = build([*filter(None, [host.get(f"{PASSED}COMMAND")]), *words], host)
    sources.check(wanted.request.mounts, ())
    run.start(wanted, host)
