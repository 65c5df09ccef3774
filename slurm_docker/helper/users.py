"""Forking, entering namespaces, and giving up root."""

import contextlib
import ctypes
import json
import logging
import os
import pwd
import resource
from collections.abc import Callable, Iterator, Sequence

from ..common import kernel, syscalls
from ..common.errors import SdockerError

# It converts images and asks NVML. A node without this account uses nobody.
WORKER = "sdocker"
NOBODY = 65534
PR_SET_DUMPABLE = 4
KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219, "ppc64le": 271, "s390x": 280}
KEYCTL_JOIN_SESSION_KEYRING = 1
_libc = ctypes.CDLL(None, use_errno=True)
# Looked up now, since the loader must not run once we are in a job's mount namespace.
_setns, _prctl, _syscall = _libc.setns, _libc.prctl, _libc.syscall
log = logging.getLogger(__name__)


@contextlib.contextmanager
def until_exit() -> Iterator[None]:
    """For the whole life of a fork, which must never return into its parent's code."""
    try:
        yield
    except Exception:
        log.exception("a fork of sdockerd failed")
    finally:
        os._exit(0)


def start_fork(work: Callable[[], bytes], *kept: int) -> Callable[[], bytes]:
    """Returns a function that waits for the work's result, or raises its error. The fork has only these descriptors."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        with until_exit(), open(writing, "wb") as pipe:
            syscalls.close_all_but([writing, *kept])
            try:
                pipe.write(b"+" + work())
            except SdockerError as error:
                pipe.write(json.dumps([error.message, error.hint]).encode())
    os.close(writing)

    def result() -> bytes:
        with open(reading, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(pid, 0)
        if not answer:
            raise SdockerError("a process of sdockerd's failed or was killed", "try again, and tell the admins")
        if not answer.startswith(b"+"):
            raise SdockerError(*json.loads(answer))
        return answer[1:]

    return result


def in_fork(work: Callable[[], bytes]) -> bytes:
    return start_fork(work)()


def enter(namespace: int) -> None:
    if _setns(namespace, 0) < 0:
        raise OSError(ctypes.get_errno(), f"can't enter the job's namespace: {os.strerror(ctypes.get_errno())}")


def leave_keyring() -> None:
    """Whoever has a session keyring may use its keys, and ours is root's. This takes a new, empty one."""
    if number := KEYCTL.get(os.uname().machine):
        _syscall(ctypes.c_long(number), ctypes.c_long(KEYCTL_JOIN_SESSION_KEYRING), None)


def take_limits(limits: Sequence[tuple[int, int]]) -> None:
    for number, wanted in enumerate(limits):
        try:
            resource.setrlimit(number, wanted)
        except (ValueError, OSError):
            # Where root may not raise a limit, ours is the lower one.
            _, hard = resource.getrlimit(number)
            resource.setrlimit(number, (wanted[0] if 0 <= wanted[0] < hard else hard, hard))


def become(uid: int, gid: int, groups: Sequence[int]) -> None:
    """Gives up root for good. Until `open_to_owner`, the user can signal this process, but not read or trace it."""
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    _prctl(PR_SET_DUMPABLE, ctypes.c_ulong(0), None, None, None)


def open_to_owner() -> None:
    """For a process that holds nothing of root's any more. Otherwise its files in /proc would stay root's."""
    _prctl(PR_SET_DUMPABLE, ctypes.c_ulong(1), None, None, None)


def worker_ids() -> tuple[int, int]:
    try:
        account = pwd.getpwnam(WORKER)
    except KeyError:
        return NOBODY, NOBODY
    return account.pw_uid, account.pw_gid


def become_worker(groups: Sequence[int] = ()) -> None:
    leave_keyring()
    # sdockerd is spared by the OOM killer, and what it has others do must not be.
    with contextlib.suppress(PermissionError):
        kernel.write("/proc/self/oom_score_adj", b"0")
    become(*worker_ids(), groups)
