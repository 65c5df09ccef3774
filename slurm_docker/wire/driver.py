"""What is known of the driver: the node's GPUs, and what goes into a container for them."""

from ..common.frozen import dataclass, field
from .values import Gpu, Mount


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
    is_file: bool = False
    is_device: bool = False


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
