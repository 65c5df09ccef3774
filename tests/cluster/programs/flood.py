"""Sends sdockerd truncated, oversized, silent and flooding requests until stdin closes, and counts its answers."""

import collections
import contextlib
import json
import os
import select
import socket
import struct
import sys

from slurm_docker.wire import protocol
from slurm_docker.wire.site import FindNodeImages

RUN = protocol.encode(FindNodeImages("lab/busybox"))
answers = collections.Counter()
silent = []


def connect():
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(protocol.SOCKET)
    return connection


def attempt(data, fds=()):
    with connect() as connection:
        with contextlib.suppress(OSError):
            socket.send_fds(connection, [data], fds)
            connection.shutdown(socket.SHUT_WR)
        with contextlib.suppress(protocol.Hangup):
            answer = protocol.receive(connection, protocol.MAX_REPLY)
            answers[answer.body["message"] if answer.kind == "Failure" else answer.kind] += 1


def was_told(words):
    return any(words in answer for answer in answers)


def repeat_until(done, step):
    """Goes by sdockerd's answers, as the count that it takes depends on the machine's speed."""
    for _ in range(200_000):
        if done():
            return
        step()
    sys.exit(f"gave up after these answers: {answers}")


def hold_more():
    silent.extend(connect() for _ in range(5))
    attempt(RUN[:-5])


for data in (RUN[:2], RUN[:-5], struct.pack("!I", 2**31), struct.pack("!I", 3) + b"\xff\0["):
    attempt(data)
attempt(RUN, [os.open("/", os.O_RDONLY)] * 200)
repeat_until(lambda: was_told("the site's limit"), hold_more)
del silent[5:]
print("flooding", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    attempt(RUN[:-5])
print(json.dumps(answers))
