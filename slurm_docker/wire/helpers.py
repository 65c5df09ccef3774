"""The messages between sdockerd and the short-lived processes that it starts.

Those of the mount helper travel as protocol.py describes. A field that is a descriptor has its number in sdockerd,
and the helper gives the descriptor that number too.
"""

from dataclasses import dataclass, field

from .values import Account, Gpu, Identity, IdMaps, Image, Mount

# In an Attach, it stands before the targets of the sandbox's own mounts, which a user's may cover.
SYSTEM = "system:"


@dataclass(frozen=True)
class Inventory:
    """What NVML's helper prints."""

    driver_version: str = ""
    # Whole cards in PCI order, and then MIG instances, as Slurm has them.
    gpus: tuple[Gpu, ...] = ()
    cuda_version: str = ""
    version: int = 2


@dataclass(frozen=True)
class Attachment:
    mount: Mount
    # For a bind, the caller's O_PATH descriptor. With none, the source is a file of the site's, such as the driver's.
    handle: int | None = None
    is_file: bool = False
    is_device: bool = False


@dataclass(frozen=True)
class Descriptors:
    """These come before a job."""

    numbers: tuple[int, ...]


@dataclass(frozen=True)
class Caller:
    identity: Identity
    mount_namespace: int
    hard_limits: tuple[int, ...]


@dataclass(frozen=True)
class Layers:
    """Directories, the top one first, and the maps through which their owners are to be seen."""

    directories: tuple[str, ...]
    ids: IdMaps | None = None


@dataclass(frozen=True)
class MountedFiles:
    """The namespace in which an image's files are mounted, and their FUSE servers' user namespace and pidfds."""

    mount_namespace: int
    user_namespace: int
    servers: tuple[int, ...]

    @property
    def handles(self) -> tuple[int, ...]:
        return self.mount_namespace, self.user_namespace, *self.servers


@dataclass(frozen=True)
class Lower:
    """What lies under a container's changes. It has one of the two."""

    layers: Layers | None = None
    files: MountedFiles | None = None

    @property
    def handles(self) -> tuple[int, ...]:
        return self.files.handles if self.files else ()


@dataclass(frozen=True)
class MakeUserNamespace:
    """Answered with its descriptor."""

    owner: Identity
    ids: IdMaps
    # For a task that Slurm has put into a user namespace, that one. A process can enter only a child of its own.
    parent: int | None = None


@dataclass(frozen=True)
class ActForTask:
    """The helper becomes the caller, and reads a command line from `task`. It then is a client on its channel."""

    caller: Caller
    task: int
    # What it writes to in order to join the task's cgroups, and the text of the task's /proc/PID/cgroup.
    cgroup_files: tuple[str, ...]
    membership: str


@dataclass(frozen=True)
class LookUp:
    """Answered with the identity, completed by the name service."""

    identity: Identity


@dataclass(frozen=True)
class TryIdMapping:
    """Answered with whether the kernel can show this directory with other owners."""

    directory: str


@dataclass(frozen=True)
class MakeOwnerLayer:
    """A layer under which all files have one owner: the given one, or else the one that has the most."""

    layers: Layers
    directory: str
    owner: tuple[int, int] | None


@dataclass(frozen=True)
class MountFiles:
    """Answered with the handles of a MountedFiles. With no `ids`, every file is the caller's."""

    caller: Caller
    files: tuple[int, ...]
    ids: IdMaps | None


@dataclass(frozen=True)
class UnpackFiles:
    """The top one first."""

    caller: Caller
    files: tuple[int, ...]
    directory: str


@dataclass(frozen=True)
class ReadImage:
    """Answered with ImageFacts. It reads `lower`, or with none, the container that has this mount namespace."""

    caller: Caller
    user: str
    lower: Lower | None = None
    container: int | None = None


@dataclass(frozen=True)
class ImageFacts:
    # Only the settings that enroot keeps in its files.
    image: Image
    account: Account | None


@dataclass(frozen=True)
class DriverSetup:
    """What NVIDIA's hooks would do in a container. Each path is one inside."""

    version: str = ""
    attachments: tuple[Attachment, ...] = ()
    libraries: tuple[str, ...] = ()
    # Each link's path and its text.
    links: tuple[tuple[str, str], ...] = ()
    files: dict[str, str] = field(default_factory=dict)
    graphics: bool = False
    # Whether the GPUs work with an image's forward-compatibility libraries.
    forward_compatible: bool = True


@dataclass(frozen=True)
class Assemble:
    """Gives a sandbox its root and its mounts. Answered with warnings."""

    caller: Caller
    sandbox: int
    lower: Lower
    directory: str
    # The mount namespace of a running container that has that directory mounted already.
    sibling: int | None
    image: Image
    # The command's, if it does not run as the caller.
    user_namespace: int | None
    has_range: bool
    attachments: tuple[Attachment, ...]
    devices: tuple[str, ...]
    driver: DriverSetup
    shm_size: int
    read_only: bool
    proc_options: str


@dataclass(frozen=True)
class Attach:
    """From the user's part of the helper to root's, with the target's handle. `name` is a planned mount's target.

    With no name, a handle on a source in the container comes first.
    """

    name: str = ""


@dataclass(frozen=True)
class TakeOver:
    """As root of this user namespace, makes all of a container's changes root's."""

    caller: Caller
    directory: str
    user_namespace: int | None


@dataclass(frozen=True)
class OpenTree:
    """Answered with a handle on a container's own files, without what is mounted on them."""

    caller: Caller
    lower: Lower
    directory: str
    # The mount namespace of a running container that has that directory mounted already.
    sibling: int | None
