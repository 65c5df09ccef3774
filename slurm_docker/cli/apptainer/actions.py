"""`apptainer exec`, `run` and `shell`: Apptainer's flags become the request that `sdocker run` makes."""

import os
from collections.abc import Mapping, Sequence

from ...common import delegation
from ...common.errors import SdockerError, tell
from ...common.frozen import replace
from ...common.units import clean_path
from ...devices import observe
from ...images import files
from ...images.callbacks import User
from ...keeper import client
from ...mpi import ranks
from ...plan.command import Command
from ...rootfs import sources
from ...task import run, surroundings
from ...wire.run import GpuChoice, Process, RunRequest
from ...wire.values import Metadata, Mount, Networking
from .. import mount_syntax, resource_flags, values
from ..options import Options
from . import flags, mounts, variables

INSTANCE, REGISTRY, DOCKERS = "instance://", "docker://", "docker-daemon:"
IMPLIED = {
    "--compat": ("--containall", "--no-umask", "--no-eval", "--writable-tmpfs"),
    "--containall": ("--contain", "--pid", "--ipc", "--cleanenv"),
}
UNDONE = {"--no-pid": "--pid", "--no-nv": "--nv", "--no-rocm": "--rocm"}
NETWORKS = {"none": "none", "bridge": "bridge", "fakeroot": "bridge"}
# Its first argument is the shell that was asked for.
SHELL = """wanted=$1; shift
if [ -x "$wanted" ]; then exec "$wanted" "$@"; fi
if [ -x /bin/bash ]; then export SHELL=/bin/bash; exec /bin/bash --norc "$@"; fi
export SHELL=/bin/sh; exec /bin/sh "$@"
"""
# These shape a container, so they can't hold for a command that joins one.
SETTLED = (
    *("--home", "--no-home", "--no-mount", "--scratch", "--workdir", "--contain", "--fakeroot", "--writable"),
    *("--writable-tmpfs", "--nv", "--rocm", "--ipc", "--dns", "--hostname", "--cpus", "--memory", "--pids-limit"),
)
NO_UMASK = 0o022


def image_name(text: str) -> str:
    """Returns sdocker's name for it. To Apptainer, whatever has no scheme is a path."""
    if os.path.lexists(text):
        return os.path.abspath(text)
    if text.startswith((REGISTRY, DOCKERS)):
        return text.partition(":")[2].removeprefix("//")
    if text.startswith(files.PREFIXES):
        return text.replace("://", ":", 1)
    if "://" in text or text.startswith("oci:"):
        hint = "name a file, a directory, docker://NAME, docker-daemon:NAME, docker-archive:FILE or oci-archive:FILE"
        raise SdockerError(f"images from {text.partition(':')[0]} are not supported: {text}", hint)
    raise SdockerError(f"the image {text} does not exist", "check its path; a registry's image is docker://NAME")


def read(verb: str, words: Sequence[str], host: Mapping[str, str]) -> tuple[Options, list[str]]:
    """Returns the flags with those that they imply, and the image with the words after it."""
    options, arguments = flags.read(verb, words, host)
    for name, others in IMPLIED.items():
        if options.on(name):
            options.update({other: ["true"] for other in others})
    for name, other in UNDONE.items():
        if options.on(name):
            options.pop(other, None)
    if not arguments:
        raise SdockerError("no image was given", f"write: apptainer {verb} [FLAGS] IMAGE ...")
    flags.warn(verb, options, arguments[0].startswith(REGISTRY))
    return options, arguments


def _command(verb: str, options: Options, arguments: Sequence[str]) -> Command:
    if verb == "shell":
        return Command(("-c", SHELL, "sh", options.last("--shell"), *arguments), "/bin/sh")
    if verb == "run":
        return Command(tuple(arguments), evaluates_arguments=not options.on("--no-eval"))
    if not arguments:
        raise SdockerError("exec needs a command", "write: apptainer exec [FLAGS] IMAGE COMMAND...")
    return Command(tuple(arguments), "")


def _is_typed() -> bool:
    """Whether a user's shell has started us as a job, with one file for input and output, as a terminal is.

    An engine's commands must leave the terminal alone, since several of them share it.
    """
    pid = delegation.pid() or os.getpid()
    try:
        return os.getpgid(pid) == pid and os.path.samefile(f"/proc/{pid}/fd/0", f"/proc/{pid}/fd/1")
    except OSError:
        return False


def _network(options: Options) -> str:
    name = options.last("--network")
    if name and name not in NETWORKS:
        raise SdockerError(f"--network {name} is not supported", "use none or bridge")
    return NETWORKS.get(name, "bridge" if options.on("--net") else "host")


def _with_gpus(request: RunRequest, options: Options, env: Mapping[str, str], host: Mapping[str, str]) -> RunRequest:
    flag = next(filter(options.on, ("--nv", "--rocm")), "")
    if not flag:
        return replace(request, task=replace(request.task, usable_devices=(), channels=()))
    more = {**host, **env}.get("NVIDIA_DRIVER_CAPABILITIES", "").split(",")
    return replace(
        request,
        gpus=(GpuChoice(flag), *values.gpu_variables(env)),
        driver_capabilities=("video", *filter(None, more)),
        # Apptainer checks none of an image's demands on the driver.
        requirements={"NVIDIA_DISABLE_REQUIRE": "true"},
    )


def _with_mounts(request: RunRequest, options: Options, asked: Sequence[Mount]) -> tuple[RunRequest, tuple[str, ...]]:
    """Returns the sources that are to be created too."""
    here = request.task.directory
    home = mounts.home(options, here)
    without = mounts.left_out(options)
    taken = [clean_path(mount.target) for mount in asked]
    usual = [mount for mount in mounts.usual(options, home, without, here) if clean_path(mount.target) not in taken]
    if home in usual:
        usual = [mount for mount in usual if mount is home or mount.target != home.target]
    chosen = [*filter(mount_syntax.has_effect, asked), *filter(mounts.is_allowed, usual)]
    if "cwd" not in without:
        chosen += filter(mounts.is_allowed, mounts.of_directory(here, chosen))
    request = replace(
        request,
        mounts=tuple(chosen),
        devices=resource_flags.devices([mount.source for mount in filter(mount_syntax.names_devices, asked)])[0],
        home=clean_path(home.target),
        workdir=request.workdir or mounts.start(options, here, clean_path(home.target), chosen),
        unmounts=("/",) if "bind-paths" in without else tuple(item for item in without if item.startswith("/")),
    )
    return request, tuple(mount.source for mount in usual if mount.origin == "user" and mount is not home)


def _new(request: RunRequest, options: Options, text: str) -> RunRequest:
    is_in_place = options.on("--writable")
    image = files.resolve(image_name(text), is_in_place)
    return replace(
        request,
        image=image.name,
        is_squashfs=image.is_squashfs,
        pull="never" if text.startswith(DOCKERS) else "missing",
        mount_directory=False,
        create_workdir=not request.workdir,
        user="0" if options.on("--fakeroot") else "",
        network=_network(options),
        networking=Networking(dns=tuple(flags.listed(options, "--dns"))),
        ipc="private" if options.on("--ipc") else "host",
        pid="private" if options.on("--pid") else "host",
        hostname=options.last("--hostname") or (os.uname().nodename if options.on("--uts") else ""),
        read_only=not (is_in_place or options.on("--writable-tmpfs")),
        writable=is_in_place or options.on("--writable-tmpfs"),
        cpus=resource_flags.cpu_count(options.last("--cpus", "0")),
        memory=values.memory(options.last("--memory", "0")),
        pids_limit=values.pids_limit(options.last("--pids-limit", "0")),
    )


def _joining(request: RunRequest, options: Options, asked: Sequence[Mount], name: str) -> RunRequest:
    """Makes the request one that enters an instance.

    The keeper refuses a mount that the instance lacks. A command gets the GPUs that both it and the task have.
    """
    if settled := [name for name in SETTLED if options.last(name) not in ("", "false")]:
        tell(f"warning: going on without {', '.join(settled)}: an instance gets those when it starts")
    here = request.task.directory
    workdir = request.workdir
    if not workdir:
        # Where it starts depends on the instance's mounts, which takes a question of its own.
        delegation.leave_to_task()
        from . import instances

        plan = instances.named(name)[0].plan
        workdir = mounts.start(options, here, plan.identity.home, plan.mounts)
    network = "none" if _network(options) == "none" else ""
    return replace(request, name=name, reuse="guest", mounts=tuple(asked), workdir=workdir, network=network)


def build(
    verb: str, options: Options, image: str, command: Command, host: Mapping[str, str], is_quiet: bool
) -> run.ContainerSpec:
    host = {**host}
    if options.on("--no-umask") and os.umask(NO_UMASK) != NO_UMASK:
        delegation.leave_to_task()
    lost = variables.of_slurm(host)
    os.environ.update(lost)
    task = observe.task(lost | host, (image, *command.arguments))
    given = variables.injected(options, host)
    asked = mounts.asked(options, task.directory)
    request = RunRequest(
        image="",
        task=task,
        quiet=is_quiet,
        workdir=options.last("--cwd"),
        metadata=Metadata(values.shortened(command.arguments), command.entrypoint),
        front_end="apptainer",
    )
    told = {"COMMAND": verb, "ENVIRONMENT": "/.singularity.d/env/91-environment.sh"}
    creatable: tuple[str, ...] = ()
    if image.startswith(INSTANCE):
        request = _joining(request, options, asked, image.removeprefix(INSTANCE))
    else:
        request, creatable = _with_mounts(_new(request, options, image), options, asked)
        request = _with_gpus(replace(request, mounts=(*request.mounts, *ranks.mounts(host))), options, given, host)
        name = image_name(image)
        told |= {"CONTAINER": name, "NAME": os.path.basename(name), "BIND": ",".join(each.target for each in asked)}
    command = variables.provided(command, options, host, given, told)
    if not options.on("--cleanenv"):
        defaults = ranks.variables(host, command.arguments)
        command = replace(command, defaults={name: defaults[name] for name in defaults if name.startswith("PMIX_")})
    if request.image:
        # Where Apptainer mounts /etc/localtime, the node's zone becomes a default.
        request, zoned = surroundings.provided(request, Command(), {})
        command = replace(command, defaults=zoned.defaults | command.defaults)
    cpuset = resource_flags.cpuset(options.last("--cpuset-cpus"))
    tty = verb == "shell" or (verb != "start" and _is_typed())
    process = Process(command.arguments, command.entrypoint, command.env, tty, cpuset=cpuset, creatable=creatable)
    return run.ContainerSpec(request, command, process)


def from_words(verb: str, words: Sequence[str], host: Mapping[str, str], is_quiet: bool) -> run.ContainerSpec:
    options, (image, *arguments) = read(verb, words, host)
    if image.startswith(("/dev/", "/proc/")):
        delegation.leave_to_task()
    return build(verb, options, image, _command(verb, options, arguments), host, is_quiet)


def keeper(need: client.Need, is_quiet: bool = False) -> client.Keeper:
    if os.environ.get("SDOCKER_MODE") == "direct":
        raise SdockerError("Apptainer's commands can't be had in direct mode", "unset SDOCKER_MODE")
    return client.Keeper(User(is_quiet), need, is_anywhere=True)


def start(wanted: run.ContainerSpec, host: Mapping[str, str]) -> str:
    sources.check(wanted.request.mounts, wanted.process.creatable)
    return run.start(wanted, host, keeper(client.need_of(wanted.request), wanted.request.quiet))


def main(verb: str, words: Sequence[str], host: Mapping[str, str], is_quiet: bool) -> None:
    start(from_words(verb, words, host, is_quiet), host)
