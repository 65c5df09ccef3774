"""What becomes of --privileged, --cap-add, --cap-drop and --security-opt."""

import re
from collections.abc import Iterable

from ..common.errors import SdockerError
from ..wire.config import Config
from ..wire.run import RunRequest
from . import front_ends

# In the order of their numbers.
CAPABILITIES = (
    "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE "
    "NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN "
    "SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE "
    "MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE"
).split()
DOCKERS = {
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP", "NET_BIND_SERVICE"),
    *("NET_RAW", "SYS_CHROOT", "MKNOD", "AUDIT_WRITE", "SETFCAP"),
}
# The others that do something in a user namespace that owns only the container's mounts and host name.
USEFUL = {"DAC_READ_SEARCH", "SYS_PTRACE", "SYS_ADMIN"}
CAP_ADD = "--cap-add="
NO_FILTER = ("--security-opt=seccomp=unconfined", "--security-opt=seccomp:unconfined")
LIFTING = r"--security-opt=(seccomp|apparmor|label|systempaths)[=:](unconfined|disable)"


def _name(text: str) -> str:
    return text.upper().removeprefix("CAP_")


def _known(texts: Iterable[str], flag: str) -> set[str]:
    names = {*map(_name, texts)}
    if unknown := names.difference(CAPABILITIES, ["ALL"]):
        raise SdockerError(f"{flag} {min(unknown)[:80]}: there is no such capability", "`man capabilities` lists them")
    return names


def capabilities(request: RunRequest) -> tuple[str, ...]:
    """Returns those that root has in a sandbox. As in Docker, one that is both dropped and added is there."""
    added = _known((flag.removeprefix(CAP_ADD) for flag in request.privileges if flag.startswith(CAP_ADD)), "--cap-add")
    dropped = _known(request.dropped_capabilities, "--cap-drop")
    if "ALL" in added:
        kept = {*CAPABILITIES} - dropped
    elif "ALL" in dropped:
        kept = added
    else:
        kept = (DOCKERS - dropped) | added
    return tuple(name for name in CAPABILITIES if name in kept)


def as_bits(names: Iterable[str]) -> tuple[int, int]:
    """Returns the lower and the upper half of the kernel's mask."""
    upper, lower = divmod(sum(1 << CAPABILITIES.index(name) for name in names), 2**32)
    return lower, upper


def is_filtered(request: RunRequest, config: Config) -> bool:
    if config.privileges.filter == "docker":
        return True
    return front_ends.is_sandbox(request.front_end) and not any(flag in NO_FILTER for flag in request.privileges)


def may_mount(request: RunRequest, config: Config) -> bool:
    """Whether the filter lets through what Docker's does with SYS_ADMIN. A filter of the site's never does."""
    is_own_filter = config.privileges.filter == "none" and front_ends.is_sandbox(request.front_end)
    return is_own_filter and "SYS_ADMIN" in capabilities(request)


def is_granted(flag: str, request: RunRequest, config: Config) -> bool:
    """Whether the container is as this one of the request's `privileges` wants it."""
    is_sandbox = front_ends.is_sandbox(request.front_end)
    if re.fullmatch(LIFTING, flag):
        # A sandbox's /proc and /sys stay masked. No container has a profile to lift.
        return config.privileges.filter == "none" and not (is_sandbox and "systempaths" in flag)
    if not (is_sandbox and flag.startswith(CAP_ADD)):
        return False
    name = _name(flag.removeprefix(CAP_ADD))
    return may_mount(request, config) if name == "SYS_ADMIN" else name in DOCKERS | USEFUL
