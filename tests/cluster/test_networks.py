"""Containers' own networks. All traffic stays between the lab's nodes."""

import pytest
from lab import overrides, versions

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
SERVERS = """
mkdir site; echo served > site/f
busybox httpd -f -p 18081 -h site &
busybox httpd -f -p 127.0.0.1:18082 -h site &
for url in node1:18081 127.0.0.1:18082; do until busybox wget -qO- http://$url/f > got; do sleep 0.1; done; done
"""
# The node's own server, then the one on its localhost by each address that a container's network has.
LOCALHOST = """
sdocker run --network bridge --add-host job:host-gateway lab/busybox sh -c '
    for url in job:18081 job:18082 198.18.0.1:18082 203.0.113.2:18082 203.0.113.3:18082 203.0.113.53:18082; do
        timeout 20 wget -qO- http://$url/f || echo closed
    done'
"""
BRIDGE = """
head -c 3000000 /dev/urandom > large
srun -N1 -w node2 --overlap busybox httpd -f -p 18081 -h site &
until busybox wget -qO- http://node2:18081/f > got; do sleep 0.1; done
sdocker run --network bridge lab/busybox sh -ec 'wget -qO- http://node2:18081/f; echo $(ls /sys/class/net); hostname -i'
sdocker run --network bridge lab/debian getent hosts server.test | cut -d' ' -f1

python3 -c 'import socket; s = socket.create_server(("node1", 18083)); open("listens", "w")
open("received", "wb").write(s.accept()[0].makefile("rb").read())' & receiver=$!
until [ -e listens ]; do sleep 0.1; done
sdocker run --network bridge --add-host job:host-gateway lab/debian bash -c 'cat large > /dev/tcp/job/18083'
wait $receiver; cmp large received

sdocker run -d --name web -p 18080:80 lab/busybox httpd -f -p 80 -h site > id
until busybox wget -qO- http://node1:18080/f; do sleep 0.1; done
fetch() { sdocker run --network $1 lab/busybox timeout 20 wget -qO- http://$2/f || echo closed; }
address() { sdocker inspect -f "{{.NetworkSettings.Networks.$1.IPAddress}}" web; }
sdocker network create own > id; sdocker network create other > id; sdocker network create --internal closed > id
sdocker network connect own web; sdocker network connect closed web
echo peers $(fetch bridge $(address bridge); fetch other $(address own); fetch own $(address own); fetch closed web)
# The server does answer at that address, and a container on the bridge does reach it by its published port.
echo controls $(fetch container:web $(address bridge); fetch bridge 10.77.0.1:18080)
echo outside $(fetch own node2:18081; fetch own server.test:18081) \
    $(fetch closed 10.77.0.2:18081; fetch closed node2:18081)
uplinks=$(for pid in $(pgrep slirp4netns); do grep -q job_$SLURM_JOB_ID/ /proc/$pid/cgroup && echo $pid; done)
echo $uplinks | wc -w; kill -KILL $uplinks
for pid in $uplinks; do until grep -q zombie /proc/$pid/status; do sleep 0.1; done; done
fetch own node2:18081
sdocker run --network none lab/busybox sh -c 'ls /sys/class/net; wget http://10.77.0.2:18081 2>&1 | grep -c unreach'
"""
END = "kill $(jobs -p)"
# For both sdocker and Docker. Only the network with a --subnet has the same addresses in both.
SEQUENCE = r"""
trap 'docker rm -f web db guest made > log 2>&1; docker network rm front back spare > log 2>&1' EXIT
status() { "$@" > log 2>&1 && echo 0 || echo $?; }
serve='echo $0 > /tmp/f; exec httpd -f -p 80 -h /tmp'
get() { docker exec $1 sh -c 'for host; do wget -qO- http://$host/f || echo no $host; done' - "${@:2}"; }
ready() { until docker exec $1 wget -qO- http://localhost/f > log 2>&1; do sleep 0.1; done; }
networks='{{range $name, $_ := .NetworkSettings.Networks}}{{$name}} {{end}}'

docker network create --label a=b --subnet 10.91.0.0/24 front | wc -c
docker network create --internal back > log; docker network create --label c spare > log
status docker network create front; status docker network create --subnet 10.91.0.128/25 overlapping
docker network ls --format '{{.Name}} {{.Driver}} {{.Scope}} {{.Internal}} {{.Labels}}'; docker network ls | sed -n 1p
docker network ls -f label=a=b --format '{{.Name}}'; docker network ls -q -f type=custom | wc -l
docker network inspect -f '{{.Name}} {{.Driver}} {{.Internal}} {{json .Labels}}' front
docker network inspect -f '{{range .IPAM.Config}}{{.Subnet}}{{end}}' front

docker run -d --name web --network front --network-alias www --expose 80 -P lab/busybox sh -c "$serve" web > log
db=$(docker run -d --name db --network name=front,alias=sql,ip=10.91.0.77 --network back lab/busybox sh -c "$serve" db)
ready web; ready db
get web db sql DB db.front ${db:0:12}; get db web www
docker exec web nslookup 10.91.0.77 | grep -o 'db.front' | sed -n 1p
docker inspect -f '{{with .NetworkSettings.Networks.front}}{{.IPAddress}}/{{.IPPrefixLen}} {{.Gateway}}{{end}}' web db
docker inspect -f "{{.HostConfig.NetworkMode}} $networks{{json .Config.ExposedPorts}}" web db
docker network inspect -f '{{range .Containers}}{{.Name}} {{.IPv4Address}}{{println}}{{end}}' front | sort
docker ps --filter network=back --format '{{.Names}}'
for start in true "docker restart -t 0 web"; do
    $start > log; ready web
    port=$(docker inspect -f '{{(index (index .NetworkSettings.Ports "80/tcp") 0).HostPort}}' web)
    docker port web 80 | grep -c "^0.0.0.0:$port$"; busybox wget -qO- http://127.0.0.1:$port/f
done
docker run --rm --name guest --network container:web lab/busybox wget -qO- http://localhost/f http://db/f

docker network connect --alias site back web; docker network disconnect front web; docker rename web renamed
get db site renamed web www; docker rename renamed web
docker restart -t 0 web > log; ready web; docker inspect -f "$networks" web; get db site
docker create --name made --network front lab/busybox wget -qO- http://site/f http://sql/f > log
docker network connect back made; docker start -a made

status docker network connect back web; status docker network disconnect front web; status docker network connect no web
status docker network connect host web; status docker network rm back; status docker network rm bridge
status docker network rm no; status docker network inspect no
for flags in "--network no" "--network-alias a --network bridge" "--network front --ip 10.91.0.77" \
    "--network front --network host" "--network container:web -p 80" "--dns nonsense"; do
    status docker run --rm $flags lab/busybox true
done
docker run --rm --network bridge --dns 10.77.0.2 --dns-search a.test --dns-option ndots:3 lab/busybox \
    grep '^[a-z]' /etc/resolv.conf
docker network prune -f --filter label=c; docker stop -t 0 web db
docker inspect -f '{{.NetworkSettings.Networks.front.IPAddress}}.{{len .NetworkSettings.Ports}}' db
docker network rm front back; status docker start db
"""


def test_bridges_lead_out_and_nowhere_else(either, root):
    root.write("names.py", NAME_SERVER)
    server = root.start("python3 names.py")
    server.expect("ready")
    lines = either.job(SERVERS + LOCALHOST + BRIDGE + END, "-N2 --nodelist=node[1-2]")
    assert lines[:6] == ["served"] + ["closed"] * 5
    assert lines[6:11] == ["served", "eth0 lo", "198.18.0.2", "10.77.0.2", "served"]
    assert lines[11:13] == ["peers closed closed served served", "controls served served"]
    assert lines[13] == "outside served served closed closed"
    # Each keeper has one slirp4netns. With no admin, the script had a keeper of its own before the first -d.
    keepers = "1" if either.mode == "site" and versions.has_sites_keepers() else "2"
    assert lines[14:] == [keepers, "served", "lo", "1"]
    assert server.finish() == 0


def test_without_its_guard_slirp4netns_leads_to_the_nodes_localhost(user):
    unguarded = '#!/bin/bash\nexec /usr/bin/.slirp4netns.kept "${@/--disable-host-loopback/--configure}"'
    with overrides.replaced("/usr/bin/slirp4netns", unguarded, mode=0o755):
        assert user.job(SERVERS + LOCALHOST + END)[3] == "served"


@pytest.mark.parametrize("who", ["user", pytest.param("alone", marks=pytest.mark.slow)])
def test_networks_give_dockers_results(docker, who, request):
    theirs = docker.job(SEQUENCE)
    assert request.getfixturevalue(who).job(f'eval "$(sdocker as-docker ./bin)"\n{SEQUENCE}') == theirs


def test_an_images_exposed_ports_reach_a_server_at_the_containers_address(user):
    script = """
    sdocker run -d --name web -P test/exposes sh -c 'echo own > /tmp/f; httpd -f -p $(hostname -i):80 -h /tmp' > id
    sdocker port web | cut -d: -f1
    until busybox wget -qO- http://node1:$(sdocker port web 80 | cut -d: -f2)/f; do sleep 0.1; done
    """
    with overrides.image("test/exposes", changes=["EXPOSE 80 443 53/udp"]):
        assert user.job(script) == ["80/tcp -> 0.0.0.0", "443/tcp -> 0.0.0.0", "own"]


@pytest.mark.slow
def test_networks_last_between_steps_and_serve_many_containers(alone):
    script = """
    srun sdocker network create own > id
    srun busybox httpd -p 18081 -f & echo served > f
    until busybox wget -qO- http://node1:18081/f > got; do sleep 0.1; done
    fetch='until [ -e go ]; do sleep 1; done; for i in 1 2 3 4 5; do wget -qO- http://job:18081/f; done'
    for i in $(seq 40); do
        sdocker run -d --network own --add-host job:host-gateway lab/busybox sh -c "$fetch"
    done > ids
    touch go; sdocker wait $(cat ids) | sort -u
    for id in $(cat ids); do sdocker logs $id; done | grep -c served
    kill $(jobs -p)
    """
    assert alone.job(script) == ["0", "200"]


@pytest.mark.slow
def test_the_policy_and_direct_mode_refuse_networks(user, direct):
    with overrides.policy('[networks]\nallow = ["host"]'):
        assert "policy" in user.run("srun sdocker network create own").stderr
        user.refused("srun sdocker run --network own lab/busybox true", "policy")
    direct.refused("srun sdocker run --network own lab/busybox true", "--network own")
    direct.refused("srun sdocker run -P lab/busybox true", "-P")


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
