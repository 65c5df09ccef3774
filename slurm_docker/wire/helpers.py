"""The messages between sdockerd and the short-lived processes that it starts.

During an upgrade, an sdockerd that has not been restarted yet starts the new release's helpers.
"""

from ..common.frozen import dataclass
from .values import Gpu, Mount

VERSION = 2


@dataclass(frozen=True)
class Inventory:
    """What NVML's helper prints."""

    driver_version: str = ""
    # Whole cards in PCI order, and then MIG instances, as Slurm has them.
    gpus: tuple[Gpu, ...] = ()
    version: int = VERSION


@dataclass(frozen=True)
class Attachment:
    mount: Mount
    # For a bind, the caller's O_PATH descriptor, by its number in sdockerd.
    handle: int | None = None
    is_file: bool = False
    is_device: bool = False


@dataclass(frozen=True)
class DeviceNode:
    """A device file as the node has it."""

    path: str
    number: int
    uid: int
    gid: int
    mode: int


@dataclass(frozen=True)
class MountJob:
    """What the mount helper reads. Before it come the task's and the container's mount namespaces, and the handles."""

    uid: int
    gid: int
    groups: tuple[int, ...]
    attachments: tuple[Attachment, ...]
    devices: tuple[DeviceNode, ...]
    read_only: bool
    owns_root: bool
    proc_options: str
    version: int = VERSION
