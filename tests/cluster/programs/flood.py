"""Sends sdockerd truncated, oversized, silent and flooding requests until stdin closes, and counts its answers."""

import collections
import contextlib
import json
import os
import select
import socket
import struct
import sys
import time

from slurm_docker.wire import protocol
from slurm_docker.wire.run import RunRequest

RUN = protocol.encode(RunRequest("lab/busybox"))
answers = collections.Counter()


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


for data in (RUN[:2], RUN[:-5], struct.pack("!I", 2**31), struct.pack("!I", 3) + b"\xff\0["):
    attempt(data)
attempt(RUN, [os.open("/", os.O_RDONLY)] * 200)
silent = [connect() for _ in range(600)]
# Some of those were refused for their rate.
time.sleep(1)
silent += [connect() for _ in range(50)]
attempt(RUN)
del silent[100:]
print("flooding", flush=True)
for _ in range(200_000):
    if select.select([sys.stdin], [], [], 0)[0]:
        break
    attempt(RUN[:-5])
print(json.dumps(answers))
