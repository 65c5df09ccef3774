"""The files that direct mode has Docker mount over an image's: its accounts, the driver, and the loader's cache.

A bare container reads what the image has of these, once for each image.
"""

import itertools
import os
import socket
import stat
from collections.abc import Callable

from ..common.frozen import replace
from ..common.units import clean_path, is_within
from ..plan import accounts, libraries
from ..plan.model import DRIVER_LIBRARIES, INSIDE, Driver, Plan
from ..wire import schema, shim_protocol
from ..wire.files import ProbedImage, read
from ..wire.values import Mount
from . import supervisor
from .state import StateDirectory

MAX_FILE = 1024 * 1024
# Starts a container with this plan and these mounts, and returns the connection to its shim.
Start = Callable[[Plan, list[Mount]], socket.socket]


def _next_file(control: socket.socket) -> tuple[bytes, list[str]]:
    """Returns the content of the next file that the shim sends, or its names if it is a directory."""
    word, fds, _, _ = socket.recv_fds(control, shim_protocol.WORD.size, 1)
    if not word:
        raise supervisor.lost()
    for fd in fds:
        try:
            mode = os.fstat(fd).st_mode
            if stat.S_ISREG(mode):
                return os.read(fd, MAX_FILE), []
            if stat.S_ISDIR(mode):
                with os.scandir(fd) as entries:
                    return b"", sorted(entry.name for entry in itertools.islice(entries, 100))
        finally:
            os.close(fd)
    return b"", []


def _probe(plan: Plan, start: Start) -> bytes:
    env = dict.fromkeys(plan.engine_env, "") | {"NVIDIA_VISIBLE_DEVICES": "void"}
    bare = replace(plan, gpus=(), driver=Driver(), devices=(), engine_env=env, network="none", host_ipc=False)
    bare = replace(
        bare, host_pid=False, log_driver="none", outside_commands=(), account=None, extra_hosts=(), memory_limit=0
    )
    # A volume that is a symlink could put the image's files over the shim. An empty tmpfs shows that harmlessly.
    covers = [Mount("tmpfs", clean_path(volume), no_exec=True) for volume in plan.image.volumes]
    with start(bare, covers) as control:
        control.send(shim_protocol.WORD.pack(shim_protocol.PROBE, 0))
        passwd, group = (os.fsdecode(_next_file(control)[0].replace(b"\0", b"")) for _ in range(2))
        cached = libraries.parse_cache(_next_file(control)[0])
        newer = [f"{libraries.COMPATIBILITY}/{each}" for each in _next_file(control)[1] if ".so" in each]
    return schema.encode(ProbedImage(passwd, group, tuple(cached), tuple(newer)))


def _driver_mounts(state: StateDirectory, plan: Plan, image: ProbedImage) -> list[Mount]:
    driver = plan.driver
    files = driver.files
    mounts = []
    if driver.route == "binds":
        offered = image.cuda_compatibility if libraries.is_forward_compatible(plan.gpus) else ()
        # Their notes can't be read from here, so they are judged by their names.
        newer = libraries.compatibility(offered, driver.version, lambda _: ())
        replaced = libraries.replaced_by(newer, driver.edits.libraries)
        added = [*newer, *(path for path in driver.edits.libraries if path not in replaced)]
        files = tuple(pair for pair in files if pair[1] not in replaced)
        key = state.name_for(repr((plan.image.files, driver, newer)))
        cache = state.cached(key, lambda: libraries.cache(added, image.libraries, os.uname().machine))
        # Where ldconfig can be run, it must be able to replace the cache. There the shim makes a copy.
        files += ((cache, f"{INSIDE}/ld.so.cache" if plan.image.owner else "/etc/ld.so.cache"),)
        if plan.image.owner:
            files += ((state.file_with(libraries.search_path(added)), "/etc/ld.so.conf.d/00-sdocker.conf"),)
        # Or a saved container would keep an empty file for each library.
        mounts.append(Mount("tmpfs", DRIVER_LIBRARIES, mode=0o755))
    return mounts + [Mount("bind", target, source, read_only=True) for source, target in files]


def mounts(state: StateDirectory, plan: Plan, start: Start) -> tuple[list[Mount], tuple[str, ...]]:
    """Returns the mounts for Docker to make, and warnings."""
    entry = f"probe-v{ProbedImage.version}-{plan.image.files.rpartition(':')[2]}"
    with open(state.cached(entry, lambda: _probe(plan, start)), "rb") as file:
        found = read(ProbedImage, file.read())
    files = {
        "/etc/passwd": accounts.passwd(found.passwd, plan.identity),
        "/etc/group": accounts.group(found.group, plan.identity),
    }
    covered = [mount.target for mount in plan.mounts if mount.kind == "bind"]
    if plan.root:
        # Root has its entry, and must be able to add others.
        covered.append("/")
    own = [
        Mount("bind", path, state.file_with(text), True)
        for path, text in files.items()
        if not is_within(path, *covered)
    ]
    warnings = libraries.graphics_warnings(found.libraries, plan.image.name) if plan.driver.graphics else ()
    return own + _driver_mounts(state, plan, found), warnings
