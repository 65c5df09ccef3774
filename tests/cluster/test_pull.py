"""Pulls, from the lab's own docker-registry."""

import secrets

import pytest
from lab import cleanup, nodes, overrides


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


def test_ranks_share_a_pull(anyone, published):
    done = anyone.run(f"ON= srun -N2 -n8 sdocker run {published} cat /version")
    assert done.stdout == "first\n" * 8
    pulled_on = [line[-5:] for line in done.stderr.splitlines() if "pulling" in line]
    assert pulled_on and len(pulled_on) == len({*pulled_on})
    assert (published in nodes.admin("node1", "docker", "images")) == (anyone.mode == "direct")
    before = manifest_requests(published)
    again = anyone.run(f"srun sdocker run {published} cat /version")
    assert (again.stdout, again.stderr, manifest_requests(published)) == ("first\n", "", before)


def test_pull_never_and_always(user, other, published):
    user.refused(f"srun sdocker run --pull never {published} true", "not on this node")
    assert user.run(f"srun sdocker run --quiet {published} true").stderr == ""
    publish(published, "second")
    # An admin's image of that name is never replaced.
    nodes.admin("node1", "docker", "tag", "lab/busybox", published)
    assert user.out(f"srun sdocker run {published} cat /version") == "first"
    assert user.out(f"srun sdocker run --pull=always {published} cat /version") == "second"
    assert "can't open '/version'" in other.run(f"srun sdocker run {published} cat /version").stderr


def test_unknown_tag(user, published):
    user.refused(f"srun sdocker run {published}:nope true", "nope", "check the name and the tag")
