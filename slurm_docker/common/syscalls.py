"""The system calls that Python lacks. Their numbers are the same on x86-64, ARM, POWER and RISC-V."""

import ctypes
import os
import struct
from collections.abc import Iterable

READ_ONLY, NO_SUID, NO_DEV, NO_EXEC = 1, 2, 4, 8
PRIVATE, SLAVE = 1 << 18, 1 << 19
MOUNT_NAMESPACE, USER_NAMESPACE = 0x20000, 0x10000000
UTS_NAMESPACE, IPC_NAMESPACE, PID_NAMESPACE, NETWORK_NAMESPACE = 0x4000000, 0x8000000, 0x20000000, 0x40000000
# What a thread shares with its process: its root, directory and umask, and its descriptors.
DIRECTORIES, DESCRIPTORS = 0x200, 0x400
DEATH_SIGNAL = 1

_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_CLOSE_RANGE, _OPENAT2 = 436, 437
_CLOSE_ON_EXEC = 1
_EMPTY_PATH, _RECURSIVE = 0x1000, 0x8000
_libc = ctypes.CDLL(None, use_errno=True)
# Looked up now, while the loader still sees the host's files.
_syscall, _setns, _unshare, _prctl = _libc.syscall, _libc.setns, _libc.unshare, _libc.prctl
_mount, _umount, _pivot_root = _libc.mount, _libc.umount2, _libc.pivot_root
_capget, _capset = _libc.capget, _libc.capset


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _call(*arguments: int | bytes | None) -> int:
    return _checked(_syscall(*[ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]))


def complete_python() -> None:
    """Adds the calls that a Python lacks if it was built for old systems, as conda-forge's is."""
    import signal

    def memfd_create(name: str, flags: int = _CLOSE_ON_EXEC) -> int:
        return _checked(_libc.memfd_create(name.encode(), flags))

    def pidfd_open(pid: int, flags: int = 0) -> int:
        return _call(_PIDFD_OPEN, pid, flags)

    def pidfd_send_signal(fd: int, number: int, info: None = None, flags: int = 0) -> None:
        _call(_PIDFD_SEND_SIGNAL, fd, number, info, flags)

    for module, function in ((os, memfd_create), (os, pidfd_open), (signal, pidfd_send_signal)):
        vars(module).setdefault(function.__name__, function)


def close_all_but(kept: Iterable[int]) -> None:
    """Leaves the first three too. Some Pythons' own `closerange` would try a billion numbers one by one."""
    first = 3
    for fd in (*sorted(kept), 2**31):
        if first < fd:
            _call(_CLOSE_RANGE, first, fd - 1, 0)
        first = max(first, fd + 1)


def open_directory(path: str) -> int:
    """Follows ordinary links, and refuses those of /proc, which can lead out of this process's root."""
    from_current_directory = -100
    no_magic_links = 2
    how = struct.pack("=3Q", os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC, 0, no_magic_links)
    return _call(_OPENAT2, from_current_directory, os.fsencode(path), how, len(how))


def enter_namespace(fd: int, kind: int = MOUNT_NAMESPACE) -> None:
    _checked(_setns(fd, kind))


def unshare(kind: int) -> None:
    _checked(_unshare(kind))


def set_process_option(option: int, value: int) -> None:
    _checked(_prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def pass_on_right_to_mount() -> None:
    """Lets the programs that this thread starts keep CAP_SYS_ADMIN, which they would lose as they are not root's."""
    version_3 = 0x20080522
    sys_admin = 21
    ambient = 47
    to_raise = 2
    header = (ctypes.c_uint32 * 2)(version_3, 0)
    # Effective, permitted and inheritable, for the lower capabilities and then for the upper.
    sets = (ctypes.c_uint32 * 6)()
    _checked(_capget(header, sets))
    sets[2] = 1 << sys_admin
    _checked(_capset(header, sets))
    _checked(_prctl(ambient, *map(ctypes.c_ulong, (to_raise, sys_admin, 0, 0))))


def rename_process(title: str) -> None:
    """Changes what `ps` shows, so that whoever ends the process that we were forked from by its name spares us."""
    set_name = 15
    _prctl(set_name, title.partition(" ")[0].encode(), None, None, None)
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
    ctypes.memmove(start, title.encode()[: end - start - 1].ljust(end - start, b"\0"), end - start)


def add_filter(program: bytes) -> None:
    """Adds a seccomp filter, given as BPF instructions of eight bytes."""
    set_seccomp = 22
    by_filter = 2
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _checked(_prctl(set_seccomp, ctypes.c_ulong(by_filter), header, None, None))


def clone_tree(fd: int, recursive: bool = True) -> int:
    """As a rule with the mounts below it, so that nothing they cover is uncovered."""
    return _call(_OPEN_TREE, fd, b"", 1 | os.O_CLOEXEC | _EMPTY_PATH | (_RECURSIVE if recursive else 0))


def set_flags(fd: int, add: int = 0, remove: int = 0, propagation: int = 0, recursive: bool = True) -> None:
    attributes = struct.pack("=4Q", add, remove, propagation, 0)
    _call(_MOUNT_SETATTR, fd, b"", _EMPTY_PATH | (_RECURSIVE if recursive else 0), attributes, len(attributes))


def attach(tree: int, target: int) -> None:
    _call(_MOVE_MOUNT, tree, b"", target, b"", 0x4 | 0x40)


def detach(path: str) -> None:
    lazily = 2
    _checked(_umount(os.fsencode(path), lazily))


def pivot_here() -> None:
    """Makes the current directory the root, also of the namespace's other processes, and drops the old root."""
    _checked(_pivot_root(b".", b"."))
    detach(".")
    os.chdir("/")


def new_file_system(kind: str, options: dict[str, str | None], flags: int = 0) -> int:
    context = _call(_FSOPEN, kind.encode(), 1)
    try:
        for key, value in {"source": kind, **options}.items():
            _call(_FSCONFIG, context, value is not None, key.encode(), None if value is None else value.encode(), 0)
        _call(_FSCONFIG, context, 6, None, None, 0)
        return _call(_FSMOUNT, context, 1, flags)
    finally:
        os.close(context)


def mount_overlay(path: str, options: str) -> None:
    """By the older call, as the newer takes a long list of layers only from Linux 6.8 on."""
    nosuid_nodev = 2 | 4
    _checked(_mount(b"overlay", os.fsencode(path), b"overlay", ctypes.c_ulong(nosuid_nodev), options.encode()))
