"""A planned driver as the files, links and libraries that are fitted into a container."""

import os
from collections.abc import Sequence, Set

from ..plan import libraries
from ..plan.model import DRIVER_LIBRARIES, Driver, Edits
from ..wire.driver import Attachment, DriverSetup
from ..wire.values import Gpu, Mount

PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
PROFILE_TEXT = (
    '{{"profiles": [{{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", {:#x}]}}],'
    ' "rules": [{{"pattern": [], "profile": "_container_"}}]}}\n'
)


def _site_file(mount: Mount) -> Attachment:
    return Attachment(mount, is_file=mount.kind == "bind" and not os.path.isdir(mount.source))


def setup(
    driver: Driver, gpus: Sequence[Gpu], others: Sequence[Edits] = (), taken: Set[str] = frozenset()
) -> DriverSetup:
    """`others` have more that is the site's, and `taken` are the targets of the user's own mounts."""
    edits = [driver.edits, *others]
    # A library's other names become links, which cost less than mounts.
    names = {target: os.path.basename(source) for source, target in driver.files}
    aliases = {path: name for path, name in names.items() if f"{DRIVER_LIBRARIES}/{name}" in names.keys() - {path}}
    sources = [(source, target) for source, target in driver.files if target not in aliases]
    mounts = []
    if driver.route == "binds":
        # Or a saved container would keep an empty file for each library.
        mounts.append(Mount("tmpfs", DRIVER_LIBRARIES, mode=0o755))
    mounts += [mount for each in edits for mount in each.mounts]
    mounts += [Mount("bind", target, source, read_only=True) for source, target in sources]
    by_target = {mount.target: mount for mount in mounts if mount.target not in taken}
    profile = PROFILE_TEXT.format(sum({1 << gpu.minor for gpu in gpus}))
    return DriverSetup(
        version=driver.version,
        attachments=tuple(map(_site_file, by_target.values())),
        libraries=tuple(path for each in edits for path in each.libraries),
        links=tuple((aliases | dict(link for each in edits for link in each.links)).items()),
        files={PROFILE: profile} if "update-application-profile" in driver.edits.hooks else {},
        graphics=driver.graphics,
        forward_compatible=libraries.is_forward_compatible(gpus),
    )
