"""Where an installation's files go."""

import os
import re

UNIT = "/etc/systemd/system/sdockerd.service"
LIBRARY = "/usr/local/lib/sdocker"
PLUGIN = f"{LIBRARY}/spank_sdocker.so"
MANIFEST = f"{LIBRARY}/installed.json"
COMMAND = "/usr/local/bin/sdocker"
# Where the .deb and the .rpm have the programs. They bring all but the plugin themselves.
PACKAGED = "/usr/lib/sdocker/bin"
PACKAGED_UNIT = "/usr/lib/systemd/system/sdockerd.service"
PROFILE = "/etc/apparmor.d/sdocker-shim"
LOADED_PROFILE = "/sys/kernel/security/apparmor/policy/profiles/sdocker-shim.*"
# Where this is 1, as on Ubuntu 24.04, a user namespace is of use only to a program that has a profile.
APPARMOR_SWITCH = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
# The file with which Ubuntu sets that. It shows the limit in a node image, which has another machine's kernel.
APPARMOR_SETTING = "/usr/lib/sysctl.d/10-apparmor.conf"
HOOKS = {"Prolog": "/etc/sdocker/prolog", "Epilog": "/etc/sdocker/epilog"}


def plugin_release(plugin: bytes) -> str | None:
    match = re.search(rb"sdocker-built-for-slurm=0x([0-9a-fA-F]+)", plugin)
    return match and f"{int(match[1], 16) >> 16}.{int(match[1], 16) >> 8 & 0xFF:02}"


def apparmor_profile(name: str, program: str) -> str:
    return f'abi <abi/4.0>, profile {name} "{program}" flags=(unconfined) {{ userns, }}'


def untrusted(path: str) -> str | None:
    """The first directory or file on the way to `path` that someone but root could change."""
    for start in {os.path.abspath(path), os.path.realpath(path)}:
        while start != "/":
            status = os.stat(start)
            if (
                status.st_uid != 0
                or (status.st_mode & 0o002 and not status.st_mode & 0o1000)
                or (status.st_mode & 0o020 and status.st_gid)
            ):
                return start
            start = os.path.dirname(start)
    return None
