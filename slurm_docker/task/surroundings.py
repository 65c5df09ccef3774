"""What the task's variables and its node imply for a container: the time zone, and the paths that variables name."""

import os
from collections.abc import Mapping

from ..common.frozen import replace
from ..common.units import clean_path, is_within
from ..plan import front_ends
from ..plan.command import SCRATCH_VARIABLES, SITE_FILE_VARIABLES, Command
from ..plan.model import ZONES, ZONES_INSIDE
from ..wire.run import RunRequest
from ..wire.values import Mount

NODES_ZONE = "/etc/localtime"


def _zone(given: str | None) -> tuple[list[Mount], dict[str, str]]:
    """`given` is the task's TZ. Most images have no zone files, and their libc then takes any name for UTC."""
    path = os.path.realpath(os.path.join(ZONES, NODES_ZONE if given is None else given.removeprefix(":")))
    name = os.path.relpath(path, ZONES)
    if not os.path.isfile(path):
        return [], {} if given is None else {"TZ": given}  # A rule, such as JST-9.
    if given is None and os.path.basename(path) in ("UTC", "UCT"):
        return [], {}
    if not is_within(path, ZONES):
        file = Mount("bind", ZONES_INSIDE, path, True, origin="launcher" if path == NODES_ZONE else "default")
        return [file], {"TZ": f":{ZONES_INSIDE}"}
    # By its name, as Java and JavaScript take no path. musl, Go and Python look in that directory unasked.
    zones = Mount("bind", ZONES_INSIDE, ZONES, read_only=True, origin="launcher")
    return [zones], {"TZ": given if given and "/" not in given[:2] else name, "TZDIR": ZONES_INSIDE}


def _named_paths(passed: Mapping[str, str], taken: list[str]) -> list[Mount]:
    mounts = []
    for name in (*SCRATCH_VARIABLES, *SITE_FILE_VARIABLES):
        value = passed.get(name, "")
        if not value.startswith("/") or is_within(path := clean_path(value), *taken) or not os.path.exists(path):
            continue
        if name in SITE_FILE_VARIABLES:
            mounts.append(Mount("bind", path, path, read_only=True, origin="default"))
        elif path not in ("/tmp", "/var/tmp", "/dev/shm"):
            # The second is for where the policy allows no such mount.
            mounts += [Mount("bind", path, path, origin="default"), Mount("scratch", path, origin="default")]
    return mounts


def provided(request: RunRequest, command: Command, host: Mapping[str, str]) -> tuple[RunRequest, Command]:
    """With the mounts and the variables for these. The task's TZ wins over the image's, and the node's zone doesn't."""
    if front_ends.is_sandbox(request.front_end):
        return request, command
    given = command.env.get("TZ", host.get("TZ"))
    mounts, zone = _zone(given)
    passed = {name: host[name] for name in SITE_FILE_VARIABLES if name in host} | command.base_env
    taken = [clean_path(mount.target) for mount in request.mounts if mount.kind == "bind"]
    if is_within(ZONES_INSIDE, *taken):
        # With the node's /etc, the container has its zone as the node does.
        mounts = []
        zone = {} if given is None else {"TZ": given}
    named = _named_paths(passed, taken)
    mounts += [each for each in named if each.kind != "bind" or not is_within(each.target, *request.unmounts)]
    if given is None:
        command = replace(command, defaults=command.defaults | zone)
    else:
        command = replace(command, env=zone | command.env | {"TZ": zone["TZ"]})
    return replace(request, mounts=(*request.mounts, *mounts)), command
