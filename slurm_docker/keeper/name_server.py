"""The name server of a job's networks. It answers for containers, and passes other questions to the node's servers."""

import collections
import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

ADDRESS, POINTER = 1, 12
IS_ANSWER, RECURSION_ASKED, RECURSION_OFFERED, FAILURE = 0x8000, 0x100, 0x80, 2
HEADER = struct.Struct("!HHHHHH")
# A compressed name that stands for the question's.
SAME_NAME = b"\xc0\x0c"
# So many fit the 512 bytes that every client takes, even with the longest name.
MAX_RECORDS = 14
# The questions that one container may have waiting for the node's servers.
MAX_WAITING = 64
SERVER_SECONDS, CLIENT_SECONDS = 2, 10


class Question(NamedTuple):
    id: int
    flags: int
    name: str
    kind: int
    # As the client has written it.
    text: bytes


class Finding(NamedTuple):
    # The name's addresses, or an address's name. If there are none, the servers are asked.
    values: Sequence[str] = ()
    servers: Sequence[str] = ()


def parse(query: bytes) -> Question | None:
    """Returns None for anything but one plain question."""
    with contextlib.suppress(struct.error, IndexError):
        number, flags, questions, *_ = HEADER.unpack_from(query)
        labels = []
        at = HEADER.size
        while 0 < query[at] < 64:
            labels.append(query[at + 1 : at + 1 + query[at]])
            at += 1 + query[at]
        kind, _ = struct.unpack_from("!HH", query, at + 1)
        if questions == 1 and not flags >> 11 and not query[at] and at < HEADER.size + 255:
            return Question(
                number, flags, b".".join(labels).lower().decode("latin1"), kind, query[HEADER.size : at + 5]
            )
    return None


def _record(question: Question, value: str) -> bytes:
    if question.kind == ADDRESS:
        data = socket.inet_aton(value)
    else:
        labels = [label.encode()[:63] for label in value.split(".") if label]
        data = b"".join(bytes([len(label)]) + label for label in labels) + b"\0"
    # No client may keep it, since a container's address can change with each start.
    return SAME_NAME + struct.pack("!HHIH", question.kind, 1, 0, len(data)) + data


def answer(question: Question, values: Sequence[str]) -> bytes:
    """With no values, this is a failure. A name that is known has no records of other kinds."""
    wanted = POINTER if question.name.endswith(".in-addr.arpa") else ADDRESS
    records = [_record(question, value) for value in values[:MAX_RECORDS] if question.kind == wanted]
    flags = IS_ANSWER | RECURSION_OFFERED | question.flags & RECURSION_ASKED | (0 if values else FAILURE)
    return HEADER.pack(question.id, flags, 1, len(records), 0, 0) + question.text + b"".join(records)


def _send(peer: socket.socket, message: bytes) -> None:
    peer.sendall(struct.pack("!H", len(message)) + message if peer.type == socket.SOCK_STREAM else message)


def _read(peer: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count and (more := peer.recv(count - len(data))):
        data += more
    return data


def _receive(peer: socket.socket) -> bytes:
    if peer.type == socket.SOCK_STREAM:
        return _read(peer, int.from_bytes(_read(peer, 2), "big"))
    return peer.recv(65535)


def _pass_on(query: bytes, question: Question, servers: Sequence[str], kind: socket.SocketKind) -> bytes:
    reply = b""
    for server in servers:
        family = socket.AF_INET6 if ":" in server else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, kind) as peer:
            peer.settimeout(SERVER_SECONDS)
            peer.connect((server, 53))
            _send(peer, query)
            reply = _receive(peer)
        # As a resolver does, this takes an answer or "no such name", and otherwise tries the next server.
        if len(reply) >= HEADER.size and reply[3] & 0xF in (0, 3):
            break
    return reply or answer(question, ())


class NameServer:
    def __init__(self, datagrams: socket.socket, streams: socket.socket, find: Callable[[str, str], Finding]) -> None:
        """`find` takes the client's address, and the name."""
        self._datagrams = datagrams
        self._streams = streams
        self._find = find
        self._lock = threading.Lock()
        self._waiting = collections.Counter[str]()
        for take in (self._take_datagram, self._take_stream):
            threading.Thread(target=self._repeat, args=(take,), daemon=True).start()

    def _repeat(self, take: Callable[[], None]) -> None:
        while True:
            try:
                take()
            except OSError:
                time.sleep(0.01)

    def _in_thread(self, client: str, work: Callable[[], object]) -> None:
        """What a client asks beyond its share is dropped, so that it can't hold up the others."""

        def run() -> None:
            with contextlib.suppress(OSError):
                work()
            with self._lock:
                self._waiting[client] -= 1

        with self._lock, contextlib.suppress(RuntimeError):
            if self._waiting[client] < MAX_WAITING:
                threading.Thread(target=run, daemon=True).start()
                self._waiting[client] += 1

    def _take_datagram(self) -> None:
        query, client = self._datagrams.recvfrom(4096)
        question = parse(query)
        if question is None:
            return
        values, servers = self._find(client[0], question.name)
        if values or not servers:
            self._datagrams.sendto(answer(question, values), client)
            return
        self._in_thread(
            client[0], lambda: self._datagrams.sendto(_pass_on(query, question, servers, socket.SOCK_DGRAM), client)
        )

    def _take_stream(self) -> None:
        peer, (client, _) = self._streams.accept()

        def converse() -> None:
            with peer:
                peer.settimeout(CLIENT_SECONDS)
                while question := parse(query := _receive(peer)):
                    values, servers = self._find(client, question.name)
                    _send(peer, answer(question, values) if values else _pass_on(query, question, servers, peer.type))

        self._in_thread(client, converse)
