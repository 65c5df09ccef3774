"""A build and the engine's containers have the task's proxies, limits, network and ids, as `run` has."""

import pytest
from lab import nodes, overrides

pytestmark = pytest.mark.slow
JOB = "--mem=2G -c2"
DOCKER = 'docker() { sdocker with-docker --image lab/busybox docker "$@"; }\n'
# Runs a script in each place, with one option, and prints its output on one line for each.
EVERYWHERE = """
everywhere() {
    echo $(sdocker run $2 lab/busybox sh -ec "$1")
    echo $(docker run --rm $2 lab/busybox sh -ec "$1")
    printf 'FROM lab/busybox\\nRUN (%s) > /out' "$1" | sdocker build -q -t made $2 - > id
    echo $(sdocker run made cat /out)
}
"""
# It also answers as a proxy, with the address that it was asked for.
SERVER = """
import http.server, os
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers(); self.wfile.write(self.path.encode() + b"\\n")
server = http.server.HTTPServer((os.environ["ADDRESS"], 18081), Echo)
if not os.fork():
    server.serve_forever()
"""


def test_the_limits_are_those_of_the_step_that_asks(user):
    script = """
    docker ps -q
    ulimit -Sn 777; ulimit -Ss 4321; ulimit -Sl 1024
    everywhere 'ulimit -n; ulimit -s; ulimit -l; head -c 70000000 /dev/zero > /dev/shm/large'
    OMP_NUM_THREADS=3 docker run --rm --ulimit nofile=555 lab/busybox sh -c 'echo $(ulimit -n) $OMP_NUM_THREADS'
    """
    assert user.job(DOCKER + EVERYWHERE + script, JOB) == ["777 4321 1024"] * 3 + ["555 3"]


def test_the_jobs_server_and_the_nodes_names_are_reached(user):
    user.write("server.py", SERVER)
    script = """
    ADDRESS=127.0.0.1 python3 server.py; ADDRESS=10.77.0.1 python3 server.py
    everywhere 'wget -qO- job:18081/gateway' --add-host=job:host-gateway
    everywhere 'wget -qO- node1:18081/name; grep search /etc/resolv.conf'
    """
    with overrides.replaced("/etc/resolv.conf", "nameserver 127.0.0.1\nsearch lab.test\n"):
        assert user.job(DOCKER + EVERYWHERE + script, JOB) == ["/gateway"] * 3 + ["/name search lab.test"] * 3


def test_the_tasks_proxy_serves_all_but_other_containers(user):
    user.write("server.py", SERVER)
    user.write(
        "compose.yaml",
        """
        services:
          web:
            image: lab/busybox
            init: true
            command: httpd -f -h /etc
            healthcheck: {test: wget -qO- localhost/hosts, interval: 0.3s, retries: 20}
        """,
    )
    script = """
    ADDRESS=127.0.0.1 python3 server.py
    export http_proxy=http://localhost:18081
    everywhere 'wget -qO- http://10.77.0.2:1/far'
    sdocker compose up --wait
    sdocker compose exec -T web sh -c 'wget -qO- http://10.77.0.2:1/far; echo $no_proxy | tr , "\\n" | grep -x web'
    """
    assert user.job(DOCKER + EVERYWHERE + script, JOB) == ["http://10.77.0.2:1/far"] * 4 + ["web"]


@pytest.fixture
def large_ids():
    """An account whose ids are beyond its range, as those from a site's directory often are."""
    nodes.admin("node1", "groupadd", "--gid=7654321", "large")
    nodes.admin("node1", "useradd", "--no-create-home", "--no-log-init", "--uid=1234567", "--gid=large", "large")
    ranges = "large:300000:65536\n"
    try:
        with overrides.replaced("/etc/subuid", ranges), overrides.replaced("/etc/subgid", ranges):
            yield "setpriv --reuid=large --regid=large --init-groups env HOME=$PWD"
    finally:
        nodes.admin("node1", "userdel", "--force", "large")


def test_a_user_with_large_ids_copies_files_in(root, large_ids):
    script = """
    echo copied > file; docker create --name box lab/busybox stat -c %u:%g /file > id
    docker cp file box:/file; docker start -a box
    """
    root.write("job", DOCKER + script)
    line = f"chown large .; {large_ids} srun -w node1 {JOB} bash -e job"
    assert root.out(line) == "1234567:7654321"
