"""The system calls that Python lacks. Their numbers are the same on x86-64, ARM, POWER and RISC-V."""

import ctypes
import os
import struct

READ_ONLY, NO_SUID, NO_DEV, NO_EXEC = 1, 2, 4, 8
PRIVATE, SLAVE = 1 << 18, 1 << 19

_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _FSPICK, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 433, 442
_PIDFD_SEND_SIGNAL = 424
_EMPTY_PATH, _RECURSIVE = 0x1000, 0x8000
_libc = ctypes.CDLL(None, use_errno=True)
# Looked up now, while the loader still sees the host's files.
_syscall, _setns, _mount = _libc.syscall, _libc.setns, _libc.mount


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _call(*arguments: int | bytes | None) -> int:
    return _checked(_syscall(*(ctypes.c_long(word) if isinstance(word, int) else word for word in arguments)))


def enter_mount_namespace(fd: int) -> None:
    _checked(_setns(fd, 0x20000))


def clone_tree(fd: int) -> int:
    """With the mounts below it, so that nothing they cover is uncovered."""
    return _call(_OPEN_TREE, fd, b"", 1 | os.O_CLOEXEC | _EMPTY_PATH | _RECURSIVE)


def set_flags(fd: int, add: int = 0, remove: int = 0, propagation: int = 0, recursive: bool = True) -> None:
    attributes = struct.pack("=4Q", add, remove, propagation, 0)
    _call(_MOUNT_SETATTR, fd, b"", _EMPTY_PATH | _RECURSIVE * recursive, attributes, len(attributes))


def attach(tree: int, target: int) -> None:
    _call(_MOVE_MOUNT, tree, b"", target, b"", 0x4 | 0x40)


def new_tmpfs(options: dict[str, str]) -> int:
    context = _call(_FSOPEN, b"tmpfs", 1)
    for key, value in {"source": "tmpfs", **options}.items():
        _call(_FSCONFIG, context, 1, key.encode(), value.encode(), 0)
    _call(_FSCONFIG, context, 6, None, None, 0)
    return _call(_FSMOUNT, context, 1, 0)


def make_file_system_read_only(root: int) -> None:
    """Every mount of it, and every descriptor that leads into it. Fails while a file is open for writing."""
    context = _call(_FSPICK, root, b"", 0x1 | 0x8)
    try:
        _call(_FSCONFIG, context, 0, b"ro", None, 0)
        _call(_FSCONFIG, context, 7, None, None, 0)
    finally:
        os.close(context)


def queue_signal(pidfd: int, number: int) -> None:
    """As sigqueue does. Python's own call can't set the signal's code."""
    si_queue = -1
    _call(_PIDFD_SEND_SIGNAL, pidfd, number, struct.pack("=3i116x", number, 0, si_queue), 0)


def remount_proc(options: str) -> None:
    remount_nosuid_nodev_noexec = 32 | 2 | 4 | 8
    _checked(_mount(None, b"/proc", None, ctypes.c_ulong(remount_nosuid_nodev_noexec), options.encode()))
