"""Pulls, from the lab's own docker-registry."""

import itertools
import re
import secrets

import pytest
from lab import cleanup, nodes, overrides, versions


def manifest_requests(name):
    log = nodes.path("node1", "/var/log/lab/registry.log").read_text()
    return log.count(f'"GET /v2/{name.partition("/")[2]}/manifests/')


def publish(name, text):
    with overrides.image(name, f"echo {text} > /version"):
        nodes.admin("node1", "docker", "push", name)


@pytest.fixture
def published():
    name = f"node1:5000/test/{secrets.token_hex(4)}"
    publish(name, "first")
    yield name
    cleanup.settle()
    for node in ("node1", "node2"):
        nodes.admin(node, "docker", "rmi", "--force", name)
        nodes.admin(node, "docker", "image", "prune", "--force")


def test_one_pull_for_each_node(anyone, published):
    done = anyone.run(f"ON= srun -N2 -n8 sdocker run {published} cat /version")
    assert done.stdout == "first\n" * 8
    assert sorted(line[-5:] for line in done.stderr.splitlines() if "pulling" in line) == ["node1", "node2"]
    assert manifest_requests(published) == 2
    again = anyone.run(f"srun sdocker run {published} cat /version")
    assert (again.stdout, again.stderr, manifest_requests(published)) == ("first\n", "", 2)


def test_pull_never_and_always(user, other, published):
    user.refused(f"srun sdocker run --pull never {published} true", "not on this node")
    on_node2 = "ON= srun -w node2 sdocker run --quiet"
    assert user.run(f"{on_node2} {published} true").stderr == ""
    publish(published, "second")
    assert other.out(f"{on_node2} {published} cat /version") == "first"
    assert other.out(f"{on_node2} --pull=always {published} cat /version") == "second"


@pytest.mark.parametrize("source", ["imported", "pulled"])
def test_a_pull_never_replaces_an_admins_image(user, published, source):
    elsewhere = f"{published}-elsewhere"
    script = f"docker tag lab/busybox {published}"
    if source == "pulled":
        # So that it has a digest, of another repository.
        with overrides.image(elsewhere):
            nodes.admin("node1", "docker", "push", elsewhere)
        script = f"docker pull {elsewhere}; docker tag {elsewhere} {published}"
    nodes.admin("node1", "sh", "-ec", script)
    done = user.run(f"srun sdocker run --pull always {published} cat /version")
    assert "by hand" in done.stderr and "can't open '/version'" in done.stderr
    # The control: Docker itself replaces it, for every user.
    replacing = f"docker run --rm --pull=always {published} cat /version 2> /dev/null"
    assert nodes.admin("node1", "sh", "-c", replacing) == "first\n"
    nodes.admin("node1", "docker", "rmi", "--force", elsewhere)


def test_a_pull_never_replaces_an_image_that_an_admin_pulled(user, other, published):
    nodes.admin("node1", "docker", "pull", published)
    nodes.admin("node1", "docker", "tag", published, "test/kept")
    publish(published, "second")
    nodes.admin("node1", "sh", "-ec", f"docker tag test/kept {published}; docker rmi test/kept")
    if not versions.has_containerd_store():
        assert user.out(f"srun sdocker run --pull always {published} cat /version") == "second"
    assert other.out(f"srun sdocker run {published} cat /version") == "first"


def test_root_connects_to_no_registry_that_the_site_does_not_share(user, other, published):
    user.program("bad_registry.py")
    server = user.start("python3 bad_registry.py trickle 127.0.0.1")
    port = server.expect(r"port (\d+)\.")[1]
    local = published.replace("node1:5000", f"localhost:{port}")
    with overrides.policy(f'[registries]\nshared = ["localhost:{port}"]'):
        assert user.out(f"srun sdocker run {local} cat /version") == "first"
        user.run(f"echo secret | sdocker login -u ada --password-stdin localhost:{port}; rm -r ~/.docker")
        other.refused(f"srun sdocker run --pull never {local} true", "not on this node")
    assert local in user.out("sdocker images") and local not in nodes.admin("node1", "docker", "images")
    # The control: Docker gives its own name.
    nodes.admin("node1", "sh", "-ec", f"docker pull {local}; docker rmi {local}")
    server.finish()
    agents = re.findall(r"(?m)^GET \S+ (\w+)", server.seen)
    assert [agent for agent, _ in itertools.groupby(agents)] == ["skopeo", "docker"]


def test_unknown_tag(user, published):
    user.refused(f"srun sdocker run {published}:nope true", "nope", "check the name and the tag")
