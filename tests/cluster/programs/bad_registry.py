"""bad_registry.py FAULT [ADDRESS]: the lab's registry with a fault. Prints its port, then each request."""

import collections
import http.server
import sys
import threading
import time
import urllib.request
from pathlib import Path

FAULT = sys.argv[1]
LARGE = 2_000_000
asked = collections.Counter()


class Handler(http.server.BaseHTTPRequestHandler):
    # containerd falls back from TLS only if its greeting is answered with a status line.
    default_request_version = "HTTP/1.0"

    def log_message(self, *_):
        pass

    def do_GET(self):
        print(self.command, self.path, self.headers["User-Agent"], flush=True)
        if FAULT == "429" and "/manifests/" in self.path:
            self.send_response(429)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "slow down"}]}')
            return
        request = urllib.request.Request(
            f"http://node1:5000{self.path}", headers={"Accept": ", ".join(self.headers.get_all("Accept", []))}
        )
        with urllib.request.urlopen(request) as answer:
            body = answer.read()
        asked[self.path] += 1
        # "flaky" answers 502 once, and then cuts a large layer off once. "closed" refuses that layer for a while.
        if FAULT == "flaky" and asked[self.path] == 1 and ("/manifests/latest" in self.path or len(body) > LARGE):
            self.send_error(502)
        elif FAULT == "closed" and len(body) > LARGE and not Path("open").exists():
            self.send_error(403)
        else:
            self.answer(answer, body)

    def answer(self, answer, body):
        self.send_response(200)
        for name in ("Content-Type", "Content-Length", "Docker-Content-Digest"):
            if name in answer.headers:
                self.send_header(name, answer.headers[name])
        self.end_headers()
        if self.command == "HEAD":
            return
        if FAULT == "trickle":
            for start in range(0, len(body), 500_000):
                self.wfile.write(body[start : start + 500_000])
                time.sleep(0.1)
            return
        half = len(body) // 2
        self.wfile.write(body[:half])
        if FAULT == "flaky" and len(body) > LARGE and asked[self.path] == 2:
            return
        if len(body) > 100_000 and FAULT == "corrupt":
            # A rank that comes after the failure rightly pulls anew, so fail only once the other three wait.
            while Path("errors").read_text().count("waiting for another") < 3:
                time.sleep(0.05)
            body = bytes(len(body))
        elif len(body) > 100_000:
            time.sleep({"stall": 600, "slow": 3}.get(FAULT, 0))
        self.wfile.write(body[half:])

    do_HEAD = do_GET


server = http.server.ThreadingHTTPServer(([*sys.argv, "node1"][2], 0), Handler)
server.handle_error = lambda *_: None
print(f"port {server.server_port}.", flush=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.stdin.read()
