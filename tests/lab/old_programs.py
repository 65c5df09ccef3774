"""Debian 11's builds of the programs that sdocker runs. None is newer than Ubuntu 22.04's or RHEL 9's."""

import contextlib
import shutil

from . import build, driving, host, nodes, overrides

# Its squashfs-tools-ng is left out. Before 1.1.3 that writes what its squashfuse can't read.
PACKAGES = ("squashfuse", "squashfs-tools", "skopeo", "slirp4netns", "rootlesskit")
PROGRAMS = ("squashfuse", "mksquashfs", "unsquashfs", "skopeo", "slirp4netns", "rootlesskit")
# The nodes have all others that these need.
LIBRARIES = ("libfuse.so.2", "libsquashfuse.so.0", "libfuseprivate.so.0", "libdevmapper.so.1.02.1")


def _files():
    argv = ["mmdebstrap", "--variant=extract", f"--include={','.join(PACKAGES)}", "bullseye"]
    return build.cached("old-programs", argv, lambda path: host.run(*argv, path))


@contextlib.contextmanager
def installed():
    """node1 with these in place of its own, and like Ubuntu 22.04 without squashfuse_ll."""
    root = _files()
    sources = {f"/usr/bin/{name}": root / "usr/bin" / name for name in PROGRAMS}
    for name in LIBRARIES:
        source = next(path for top in ("lib", "usr/lib") for path in root.glob(f"{top}/*/{name}"))
        sources[f"/usr/lib/{source.parent.name}/{name}"] = source
    with contextlib.ExitStack() as stack:
        stack.callback(driving.service, "restart", "sdockerd")
        stack.enter_context(overrides.replaced("/usr/bin/squashfuse_ll", None))
        for path, source in sources.items():
            stack.enter_context(overrides.replaced(path, None))
            shutil.copy(source, nodes.path("node1", path))
        driving.service("restart", "sdockerd")
        yield
