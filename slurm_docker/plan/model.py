"""The planner's own types. None of them leaves the process, so they can change freely."""

import os

from ..common.frozen import dataclass, field
from ..wire.run import FILE_IMAGE, Description, FrontEnd
from ..wire.values import Account, Allocation, Gpu, Identity, IdMaps, Image, LogDriver, Mount, Networking, Route
from . import front_ends

# sdocker's own files in a container. /dev is a fresh tmpfs, so no image can lay a symlink in their way.
INSIDE = "/dev/.sdocker"
# The files that are made for one container, and mounted over the image's.
GENERATED = f"{INSIDE}/generated"
NETWORK_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")
# An image with no files, for the doctor.
EMPTY_IMAGE = "sdocker.invalid/empty:latest"
# The start of the name of a directory that is an image, if a container is to write into it.
IN_PLACE = f"{FILE_IMAGE}in-place-"
SLURM_COMMANDS = ("srun", "sbatch", "salloc", "squeue", "scontrol", "scancel", "sinfo", "sacct", "sstat")
# Where they appear inside. A directory of our own would drop off the PATH of a login shell.
OUTSIDE_COMMANDS = "/usr/local/bin"

ZONES, ZONES_INSIDE = "/usr/share/zoneinfo", "/etc/zoneinfo"
# Where the binds route puts them. NVIDIA's images have this on their search path already.
DRIVER_LIBRARIES = "/usr/local/nvidia/lib64"
# Where they go in a directory that is changed in place, and the driver's programs with them.
APPTAINER_LIBRARIES = "/.singularity.d/libs"
IN_PLACE_PROGRAMS = f"{APPTAINER_LIBRARIES}/bin"


def is_in_place(image: Image) -> bool:
    return image.files.startswith(IN_PLACE)


@dataclass(frozen=True)
class Edits:
    """What a CDI spec or the driver's own files add to a container, apart from device files."""

    mounts: tuple[Mount, ...] = ()
    # Each link's path and its text.
    links: tuple[tuple[str, str], ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    # Each by its subcommand, if it is NVIDIA's, or else by its program.
    hooks: tuple[str, ...] = ()
    # The paths inside that the loader's cache must have.
    libraries: tuple[str, ...] = ()


@dataclass(frozen=True)
class Device:
    """One that is not a GPU. `kind` is its GRES's name, or else says where it comes from. CDI's are known by `name`."""

    kind: str
    name: str
    files: tuple[str, ...]
    by_cdi: bool = False
    edits: Edits = Edits()


@dataclass(frozen=True)
class Driver:
    """How the GPUs and their driver get into a container. `files` are (host path, path inside)."""

    route: Route = "none"
    devices: tuple[str, ...] = ()
    files: tuple[tuple[str, str], ...] = ()
    version: str = ""
    graphics: bool = False
    edits: Edits = Edits()


@dataclass(frozen=True)
class Plan:
    """A container. Ranks of one launch whose plans are equal may share it."""

    image: Image
    identity: Identity
    allocation: Allocation
    gpus: tuple[Gpu, ...]
    driver: Driver
    mounts: tuple[Mount, ...]
    workdir: str
    network: str
    host_ipc: bool
    host_pid: bool
    shm_size: int
    read_only: bool
    log_driver: LogDriver
    outside_commands: tuple[str, ...]
    hard_limits: tuple[int, ...]
    name: str
    # The variables that go with the devices. The user's go straight to the shim, and never here.
    engine_env: dict[str, str]
    site_env: dict[str, str]
    warnings: tuple[str, ...] = ()
    # Whom the command appears as, unless that is the caller, and the user namespace for that.
    account: Account | None = None
    ids: IdMaps | None = None
    hostname: str = ""
    extra_hosts: tuple[tuple[str, str], ...] = ()
    networking: Networking = Networking()
    # Its address on its first network, which the keeper fills in at its start.
    address: str = ""
    memory_limit: int = 0
    pids_limit: int = 0
    # Whether it gets Docker's limits on system calls, and whether those are the ones for SYS_ADMIN.
    is_filtered: bool = False
    may_mount: bool = False
    capabilities: tuple[str, ...] = ()
    no_new_privileges: bool = False
    id_start: str = ""
    devices: tuple[Device, ...] = ()
    resource_env: dict[str, str] = field(default_factory=dict)
    front_end: FrontEnd = "sdocker"

    @property
    def root(self) -> bool:
        return self.account is not None and self.account.uid == 0

    @property
    def has_range(self) -> bool:
        return self.ids is not None and self.ids.has_range

    @property
    def has_setuid(self) -> bool:
        """Whether the image's setuid programs work."""
        return self.has_range and not self.no_new_privileges

    @property
    def is_sandbox(self) -> bool:
        return front_ends.is_sandbox(self.front_end)

    def new_id(self) -> str:
        return (self.id_start + os.urandom(32).hex())[:64]

    @property
    def route(self) -> Route:
        return self.driver.route

    @property
    def device_files(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.driver.devices, *(path for each in self.devices for path in each.files)]))

    def describe(self) -> Description:
        """Each field of a description is a plan's attribute of that name, apart from those for joining."""
        names = Description.__annotations__.keys() - {"joins", "joined_gpus"}
        return Description(**{name: getattr(self, name) for name in names})
