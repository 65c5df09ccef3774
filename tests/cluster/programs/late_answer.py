"""late_answer.py SOCKET TEXT: relays Docker's socket. The answer to the first request with TEXT waits for a line."""

import contextlib
import os
import socket
import socketserver
import sys
import threading

PATH, TEXT = sys.argv[1], sys.argv[2].encode()
first, released = threading.Lock(), threading.Event()


class Relay(socketserver.BaseRequestHandler):
    is_late = False

    def ask(self, docker):
        with contextlib.suppress(OSError):
            while data := self.request.recv(65536):
                self.is_late = self.is_late or (TEXT in data and first.acquire(blocking=False))
                docker.sendall(data)
            docker.shutdown(socket.SHUT_WR)

    def handle(self):
        with socket.socket(socket.AF_UNIX) as docker, contextlib.suppress(OSError):
            docker.connect("/var/run/docker.sock")
            threading.Thread(target=self.ask, args=[docker], daemon=True).start()
            while data := docker.recv(65536):
                if self.is_late and not released.is_set():
                    print("holding", data.splitlines()[0].decode(), flush=True)
                    released.wait()
                self.request.sendall(data)


os.umask(0o077)
server = socketserver.ThreadingUnixStreamServer(PATH, Relay)
server.daemon_threads = True
threading.Thread(target=server.serve_forever, daemon=True).start()
print("listening", flush=True)
sys.stdin.readline()
released.set()
sys.stdin.read()
os.unlink(PATH)
