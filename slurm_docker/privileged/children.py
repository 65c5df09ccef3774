"""The mount helper's child processes, which do as the user whatever needs no root."""

import contextlib
import os
import resource
import signal
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from ..common.errors import SdockerError
from ..wire import protocol, schema
from ..wire.values import Identity, IdMaps
from . import syscalls

MAX_FDS = 200


class Answer(NamedTuple):
    result: object = None
    fds: Sequence[int] = ()


class Child(NamedTuple):
    pid: int
    channel: socket.socket


@contextlib.contextmanager
def doing(what: str, hint: str = "tell the admins") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SdockerError(f"can't {what}: {error.strerror}", hint) from None


def answer_and_exit(channel: socket.socket, work: Callable[[socket.socket], Answer]) -> NoReturn:
    try:
        result, fds = work(channel)
        protocol.send(channel, protocol.Done(result), fds)
    except SdockerError as error:
        protocol.send(channel, protocol.Failure(error.message, error.hint))
    except Exception as error:
        protocol.send(channel, protocol.Failure(f"the mount helper failed: {error!r}", "tell the admins"))
    finally:
        os._exit(0)


def receive(channel: socket.socket) -> protocol.Frame:
    """A helper's next message. Its failure is raised here."""
    try:
        frame = protocol.receive(channel, protocol.MAX_CHUNK, max_fds=MAX_FDS)
    except protocol.Hangup:
        raise SdockerError("the mount helper was killed", "try again") from None
    if frame.holds(protocol.Failure):
        raise schema.load(protocol.Failure, frame.body).error()
    return frame


def _close_all_but(kept: Iterable[int]) -> None:
    first = 3
    for fd in sorted(kept):
        os.closerange(first, fd)
        first = fd + 1
    os.closerange(first, resource.getrlimit(resource.RLIMIT_NOFILE)[1])


@contextlib.contextmanager
def forked(work: Callable[[socket.socket], Answer], *handles: int | None) -> Iterator[Child]:
    """The child has only these descriptors and its channel."""
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        _close_all_but([theirs.fileno(), *(fd for fd in handles if fd is not None)])
        answer_and_exit(theirs, work)
    theirs.close()
    with ours:
        yield Child(pid, ours)


def call(work: Callable[[], Answer], *handles: int | None) -> Answer:
    with forked(lambda _: work(), *handles) as child:
        frame = receive(child.channel)
    return Answer(schema.load(protocol.Done, frame.body).result, frame.fds)


def become(user: Identity, user_namespace: int | None = None, hard_limits: Sequence[int] = ()) -> None:
    """For good. Until it executes a program, the user can kill this process, but neither read nor trace it."""
    for number, limit in enumerate(hard_limits):
        if limit != resource.RLIM_INFINITY:
            soft, hard = (own if 0 <= own < limit else limit for own in resource.getrlimit(number))
            resource.setrlimit(number, (soft, hard))
    os.setgroups(user.groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(user.uid, user.uid, user.uid)
    if user_namespace is not None:
        syscalls.enter_namespace(user_namespace, syscalls.USER_NAMESPACE)
    syscalls.set_process_option(syscalls.DUMPABLE, 0)
    syscalls.set_process_option(syscalls.NO_NEW_PRIVILEGES, 1)
    syscalls.set_process_option(syscalls.DEATH_SIGNAL, signal.SIGKILL)


def user_namespace(ids: IdMaps, owner: Identity | None = None, parent: int | None = None) -> int:
    """Made with its owner's rights, so a node that allows users none gives them none. With no owner, it is root's.

    With a `parent`, this process ends up in that one, as only from there can the maps be written.
    """

    def make(channel: socket.socket) -> Answer:
        if parent is not None:
            syscalls.enter_namespace(parent, syscalls.USER_NAMESPACE)
        if owner:
            become(owner)
        with doing("make a user namespace", "this node allows users none; leave out -u"):
            syscalls.unshare(syscalls.USER_NAMESPACE)
        protocol.send(channel, protocol.Done())
        channel.recv(1)
        os._exit(0)

    # Leaving a group can open a file that is closed to that group, so only a site's range allows it.
    texts = {"setgroups": "allow" if ids.has_range else "deny"}
    for name, lines in (("uid_map", ids.users), ("gid_map", ids.groups)):
        texts[name] = "".join(f"{inside} {outside} {count}\n" for inside, outside, count in lines)
    with forked(make, parent) as child:
        receive(child.channel)
        made = os.open(f"/proc/{child.pid}/ns/user", os.O_RDONLY)
        if parent is not None:
            syscalls.enter_namespace(parent, syscalls.USER_NAMESPACE)
        for name, text in texts.items():
            hint = "tell the admins; your range in /etc/subuid or /etc/subgid may include your own id"
            with doing(f"set a user namespace's {name}", hint), open(f"/proc/{child.pid}/{name}", "wb", 0) as file:
                file.write(text.encode())
        return made
