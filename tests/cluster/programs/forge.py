"""A client of sdockerd that sends what the test says, not what is true.

Arguments: the request as JSON, the paths to offer as handles as JSON, and a command.
"""

import json
import os
import socket
import sys

from slurm_docker.client import run, site
from slurm_docker.wire import protocol, shim_protocol

request, paths = map(json.loads, sys.argv[1:3])
connection = site.connect()


def ask(kind, body, fds=()):
    text = json.dumps({"version": protocol.VERSION, "kind": kind, "body": body}).encode()
    socket.send_fds(connection, [protocol.LENGTH.pack(len(text)) + text], fds)
    answer = protocol.receive(connection, protocol.MAX_REPLY, max_fds=1)
    if answer.kind == "UsableDevices":
        return ask("UsableDevices", answer.body)
    if answer.kind == "FindImage":
        return ask("FoundImage", {})
    if answer.kind == "Failure":
        sys.exit(f"refused: {answer.body['message']}")
    return answer


ask("RunRequest", request)
fds = [os.open(path.lstrip("<"), os.O_RDONLY if path.startswith("<") else os.O_PATH) for path in paths]
monitor = ask("Handles", {"sources": ["directory"] * len(fds)}, fds).fds[0]
run.become_client(monitor, shim_protocol.spec(sys.argv[3:], {"PATH": "/usr/bin:/bin"}, "/"), "")
