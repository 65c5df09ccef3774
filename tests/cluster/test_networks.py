"""A container's own network. All traffic stays between the lab's nodes."""

import pytest
from lab import overrides

# Gives node2's address for every name, until its stdin ends.
NAME_SERVER = r"""
import select, socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print("ready", flush=True)
while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
    query, client = server.recvfrom(512)
    question = query[12 : query.index(0, 12) + 5]
    is_for_ipv4 = question.endswith(b"\0\1\0\1")
    answer = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton("10.77.0.2") if is_for_ipv4 else b""
    server.sendto(query[:2] + bytes([0x81, 0x80, 0, 1, 0, is_for_ipv4, 0, 0, 0, 0]) + question + answer, client)
"""
BRIDGE = """
mkdir site; echo served > site/f; head -c 3000000 /dev/urandom > large
srun -N1 -w node2 --overlap busybox httpd -f -p 18081 -h site &
busybox httpd -f -p 127.0.0.1:18082 -h site &
for url in node2:18081 127.0.0.1:18082; do until busybox wget -qO- http://$url/f > got; do sleep 0.1; done; done
sdocker run --network bridge --add-host job:host-gateway lab/busybox sh -ec '
    for host in node2:18081 job:18082; do wget -qO- http://$host/f; done; echo $(ls /sys/class/net); hostname -i'
sdocker run --network bridge lab/debian getent hosts server.test | cut -d' ' -f1

python3 -c 'import socket; s = socket.create_server(("127.0.0.1", 18083)); open("listens", "w")
open("received", "wb").write(s.accept()[0].makefile("rb").read())' & receiver=$!
until [ -e listens ]; do sleep 0.1; done
sdocker run --network bridge --add-host job:host-gateway lab/debian bash -c 'cat large > /dev/tcp/job/18083'
wait $receiver; cmp large received

sdocker run -d --name web -p 18080:80 lab/busybox httpd -f -p 80 -h site > id
until busybox wget -qO- http://node1:18080/f; do sleep 0.1; done
pgrep -c -u $UID slirp4netns; sdocker rm -f web; pgrep -c -u $UID slirp4netns || true
sdocker run --network none lab/busybox sh -c 'ls /sys/class/net; wget http://10.77.0.2:18081 2>&1 | grep -c unreach'
kill $(jobs -p)
"""


def test_a_bridge_leads_out_and_ends_with_its_container(either, root):
    root.write("names.py", NAME_SERVER)
    server = root.start("python3 names.py")
    server.expect("ready")
    lines = either.job(BRIDGE, "-N2 --nodelist=node[1-2]")
    assert lines[:5] == ["served", "served", "eth0 lo", "203.0.113.100", "10.77.0.2"]
    assert lines[5:] == ["served", "1", "web", "0", "lo", "1"]
    assert server.finish() == 0


@pytest.mark.parametrize(
    ("path", "content", "words"),
    [
        ("/usr/bin/slirp4netns", None, ["needs slirp4netns", "conda-forge"]),
        ("/dev/net/tun", None, ["needs /dev/net/tun", "modprobe"]),
        ("/usr/bin/slirp4netns", "#!/bin/sh\necho broken >&2", ["slirp4netns failed: broken"]),
    ],
    ids=["program", "device", "failure"],
)
def test_a_node_that_cannot_make_a_bridge_says_why(user, path, content, words):
    with overrides.replaced(path, content, mode=0o755):
        user.refused("srun sdocker run -p 8000 lab/busybox true", "--network none", *words)


def test_on_dockers_bridge_low_ports_stay_closed_unless_the_site_opens_them(direct):
    listen = "srun -w node1 sdocker run --network bridge lab/busybox timeout 1 nc -l -p 700"
    assert "Permission denied" in direct.run(listen).stderr
    with overrides.policy("[networks]\nlow_ports = true"):
        assert "Permission denied" not in direct.run(listen).stderr
