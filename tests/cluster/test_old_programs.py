"""A node whose squashfuse, squashfs-tools, skopeo, slirp4netns and rootlesskit are older than Ubuntu 22.04's."""

import json
import secrets

import pytest
from lab import nodes, old_programs, overrides

pytestmark = pytest.mark.slow
SERVERS = "pgrep -c -u $UID -x squashfuse || true"
# Prints a sum of the names, modes, sizes and contents.
SUM = "sh -c 'find /usr /var /mnt -printf \"%p %m %n %l\\n\" -type f -exec md5sum {} + | sort | md5sum'"
RESOLVER = r"""
import socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print("ready", flush=True)
while True:
    print(server.recv(512), flush=True)
"""


@pytest.fixture(scope="module", autouse=True)
def old(lab):
    with old_programs.installed():
        yield


@pytest.fixture(scope="module")
def published():
    name = f"node1:5000/test/{secrets.token_hex(4)}"
    with overrides.image(name, "echo first > /version; chown 7:8 /version; rm /usr/bin/wc", base="lab/debian"):
        nodes.admin("node1", "docker", "push", name)
    return name


def test_an_image_is_pulled_mounted_changed_and_committed(either, published):
    lines = either.job(f"""
    sdocker run -d --name c {published} sh -c 'echo second >> /version; rm /usr/bin/perl; exec sleep 600' > id
    until sdocker exec c test ! -e /usr/bin/perl; do sleep 0.1; done
    sdocker exec c sh -c 'stat -c %U /version; test ! -e /usr/bin/wc'
    {SERVERS}
    sdocker commit c changed > id
    sdocker rm -f c > id
    sdocker run changed sh -c 'cat /version; test ! -e /usr/bin/perl'
    """)
    assert lines[0] == either.name and int(lines[1]) > 0 and lines[2:] == ["first", "second"]
    assert "unpacking" not in either.read("errors")


def test_the_files_are_those_that_a_new_squashfuse_shows(user, published):
    script = f"sdocker run -u 0 {published} {SUM}; sdocker run -u 0 {published} stat -c %u:%g /version; {SERVERS}"
    here, on_node2 = user.job(script), user.job(script, "--nodelist=node2")
    assert here[:2] == on_node2[:2] and here[1] == "7:8"
    assert int(here[2]) > 0 and on_node2[2] == "0"


def test_a_file_with_extended_attributes_is_unpacked_and_the_doctor_says_so(user):
    user.out("srun --container-image=lab/busybox --container-save=./plain.sqsh true")
    marking = "-xattrs-add security.selinux=label"
    user.out(f"unsquashfs -q -n -d tree plain.sqsh; mksquashfs tree marked.sqsh -quiet -no-progress {marking}", "node2")
    for name, is_unpacked in (("plain", False), ("marked", True)):
        assert user.job(f"sdocker run ./{name}.sqsh sh -c 'chmod 700 /bin/busybox && echo changed'") == ["changed"]
        assert ("unpacking" in user.read("errors")) == is_unpacked
    assert "unpacked if they have extended attributes" in user.run("sdocker doctor").stdout
    assert "extended attributes" not in user.run("sdocker doctor", "node2").stdout


def test_a_damaged_file_is_refused_by_name(user):
    user.out("srun --container-image=lab/busybox --container-save=./image.sqsh true")
    whole = (user.files / "image.sqsh").read_bytes()
    user.write("zeroed.sqsh", whole[:96] + bytes(len(whole) - 96))
    user.refused("srun sdocker run ./zeroed.sqsh true", "can't use the image", "zeroed.sqsh")


def test_a_policy_that_can_refuse_is_obeyed(user, published):
    def policy(repository):
        scopes = {repository: [{"type": "insecureAcceptAnything"}]}
        text = json.dumps({"default": [{"type": "reject"}], "transports": {"docker": scopes}})
        return overrides.replaced("/etc/containers/policy.json", text)

    with policy("node1:5000/other"):
        user.refused(f"srun sdocker run {published} true", "/etc/containers/policy.json")
    with policy(published):
        assert user.out(f"srun sdocker run {published} cat /version") == "first"


def test_a_bridge_leads_out_but_not_to_a_resolver_on_localhost(user, root):
    root.write("resolver.py", RESOLVER)
    resolver = root.start("python3 resolver.py & cat; kill $!")
    resolver.expect("ready")
    bridged = "sdocker run --network bridge --add-host job:host-gateway lab/busybox"
    with overrides.replaced("/etc/resolv.conf", "nameserver 127.0.0.1\n"):
        lines = user.job(f"""
        {bridged} wget -qO- http://job:5000/v2/; echo
        {bridged} timeout 3 nslookup barred.test 203.0.113.3 > answer || true
        {bridged} timeout 3 nslookup passed.test > answer || true
        """)
    resolver.finish()
    assert lines == ["{}"]
    # The control: the keeper's own name server does ask it.
    assert "passed" in resolver.seen and "barred" not in resolver.seen


def test_the_engine_builds_and_publishes_a_port(user):
    user.write("Dockerfile", "FROM lab/busybox\nRUN mkdir /site; echo served > /site/f; chown 7 /site/f\n")
    script = """
    sdocker build -q -t built . > id
    sdocker with-docker --image built docker run -d -p 18080:80 built httpd -f -h /site > id
    until busybox wget -qO- http://127.0.0.1:18080/f; do sleep 0.1; done
    sdocker run -u 0 built stat -c %u /site/f
    """
    assert user.job(script, "--mem=2G -c2") == ["served", "7"]
