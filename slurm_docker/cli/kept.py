"""Kept containers on the command line. One is started from the `run` line that made it, as read for the new task."""

import os
import sys
import time
from collections.abc import Mapping, Sequence

from ..common.errors import SdockerError, tell
from ..common.frozen import replace
from ..devices import observe
from ..images import files, kept, lasting, volumes
from ..images.finder import Finder
from ..images.library import Library
from ..keeper.client import Keeper, needs_keeper
from ..keeper.container import now
from ..plan import command
from ..rootfs import sources
from ..task.run import ContainerSpec, backend
from ..wire.lasting import Kept, RunLine
from ..wire.operations import ContainerInfo
from ..wire.run import Settings
from . import is_docker, run
from .options import Options

# The flags that are about one start, and those whose values are read once, as in Docker.
NOT_STORED = ("--detach", "--pull", "--quiet", "--env", "--env-file", "--label", "--label-file")
REFUSED = ("--rm", "--volumes-from", "--cidfile", "--attach")


def _refuse_ranks(wanted: ContainerSpec) -> None:
    if wanted.request.task.launch:
        raise SdockerError("a kept container runs as one task, and this step has several", "give srun --ntasks=1")


def _line(wanted: ContainerSpec, options: Options, arguments: Sequence[str], host: Mapping[str, str]) -> RunLine:
    stored = {name: tuple(values) for name, values in options.items() if name not in NOT_STORED}
    stored["--env"] = tuple(f"{name}={value}" for name, value in run.variables(options, host).items())
    stored["--label"] = tuple(f"{name}={value}" for name, value in wanted.request.metadata.labels.items())
    return RunLine(stored, tuple(arguments), wanted.request.task.directory, is_docker())


def _created(wanted: ContainerSpec, keeper: Keeper) -> ContainerInfo:
    """Describes the new container. It is planned for that, so a line that can't run is refused now."""
    request = wanted.request
    plan = keeper.plan(replace(request, dry_run=True))
    keeper.connection.close()
    command.argv(wanted.command, plan)
    return ContainerInfo(
        id=os.urandom(32).hex(),
        name=request.name,
        state="created",
        status=0,
        pid=0,
        created=now(),
        started="",
        ended="",
        metadata=request.metadata,
        plan=plan,
        settings=Settings(request, wanted.process),
    )


def create(options: Options, arguments: Sequence[str], host: Mapping[str, str]) -> str:
    """Returns its directory. Its image is copied into the user's store now, and not when time may be short."""
    for name in REFUSED:
        if options.last(name, "false") != "false":
            raise SdockerError(f"{name} can't go with --keep", "leave one out")
    if not options.last("--name"):
        raise SdockerError("--keep needs a name, by which later jobs find the container", "add --name NAME")
    wanted = run.build(options, arguments, host, ())
    request = wanted.request
    _refuse_ranks(wanted)
    if not isinstance(keeper := backend(), Keeper):
        raise needs_keeper("--keep")
    sources.check(request.mounts, wanted.process.creatable)
    library = Library(request.quiet)
    store = library.stores.own
    if lasting.exists(kept.directory_of(store, request.name)):
        raise kept.name_taken(request.name)
    image = Finder(library.user, request).image()
    shown = _created(wanted, keeper)
    names = tuple(mount.volume for mount in request.mounts if mount.volume)
    with library.writing() as writer:
        base = library.own_copy(writer, arguments[0] if files.is_file(arguments[0]) else image.id).entry
        for name in names:
            volumes.create(store, name)
        record = Kept(
            name=request.name,
            id=shown.id,
            line=_line(wanted, options, arguments, host),
            volumes=names,
            image=base.id,
            base_files=tuple(file.key for file in base.files),
            saved=int(time.time()),
            job=0,
            shown=shown,
        )
        return kept.create(store, record)


def next_start(directory: str, detach: bool) -> ContainerSpec:
    """Returns the spec for a kept container's start.

    This process takes on the directory and the name of the one that made the container.
    """
    record = kept.read(directory)
    line = record.line
    try:
        os.chdir(line.directory)
    except OSError as error:
        tell(f"warning: {line.directory}, where {record.name} was made, is not mounted: {error.strerror}")
        os.chdir("/")
    os.environ["SDOCKER_STORE"] = lasting.store_of(directory).path
    if line.is_docker:
        sys.argv[0] = "docker"
    options = Options({name: [*values] for name, values in line.options.items()})
    options["--detach"] = [str(detach).lower()]
    host = observe.environment() | {"PWD": line.directory}
    wanted = run.build(options, (record.image, *line.arguments[1:]), host, ())
    _refuse_ranks(wanted)
    return replace(wanted, request=replace(wanted.request, kept=directory, kept_id=record.id))


def main(options: Options, arguments: Sequence[str], only_creates: bool) -> None:
    """Carries out `run --keep` or `create --keep`."""
    del options["--keep"]
    host = observe.environment()
    if options.on("--dry-run") or options.on("--json"):
        run.carry_out(run.build(options, arguments, host, ()), options, host)
        return
    directory = create(options, arguments, host)
    if only_creates:
        print(kept.read(directory).id)
        return
    wanted = next_start(directory, options.on("--detach"))
    run.close_stdin_as_docker_does(options)
    run.carry_out(wanted, options, host)
